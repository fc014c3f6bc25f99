//! Text helpers: making untrusted text, such as a pod's name, safe to print, and parsing and formatting lists.

use std::fmt::Write;

/// Whether a character could move the cursor, end or reorder a line, or be invisible. `escape_debug` has Unicode's
/// tables of such characters.
fn is_unprintable(character: char) -> bool {
    if character.is_ascii() { character.is_ascii_control() } else { character.escape_debug().len() > 1 }
}

/// Replaces unprintable characters with `?`. The result is one line that cannot control a terminal.
pub fn printable(text: &str) -> String {
    text.replace(is_unprintable, "?")
}

/// Returns equivalent JSON that is safe to print. serde escapes only the control characters below U+0020.
pub fn printable_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        if character < ' ' || !is_unprintable(character) {
            escaped.push(character);
            continue;
        }
        for unit in character.encode_utf16(&mut [0; 2]) {
            let _ = write!(escaped, "\\u{unit:04x}");
        }
    }
    escaped
}

/// Keeps about `max_bytes` bytes. It removes the middle, since a message starts with what it is about and ends with
/// what is wrong.
pub fn shortened(text: &str, max_bytes: usize) -> String {
    if text.len() <= max_bytes {
        return text.into();
    }
    let head = text.floor_char_boundary(max_bytes / 2);
    let tail = text.ceil_char_boundary(text.len() - max_bytes / 2);
    format!("{}[{} bytes left out]{}", &text[..head], tail - head, &text[tail..])
}

/// The candidate that `word` is most likely a misspelling of, if one is within `max_edits`. Case is ignored.
pub fn did_you_mean<T: AsRef<str>>(
    word: &str,
    candidates: impl IntoIterator<Item = T>,
    max_edits: usize,
) -> Option<T> {
    let word = word.trim().to_lowercase();
    let similar =
        candidates.into_iter().filter(|candidate| candidate.as_ref().len().abs_diff(word.len()) <= max_edits);
    let scored =
        similar.map(|candidate| (strsim::osa_distance(&word, &candidate.as_ref().to_lowercase()), candidate));
    scored
        .filter(|(edits, _)| *edits <= max_edits)
        .min_by_key(|(edits, _)| *edits)
        .map(|(_, candidate)| candidate)
}

/// Formats ascending numbers as ranges, such as "0, 2-5".
pub fn ranges(numbers: impl IntoIterator<Item = u16>) -> String {
    let numbers: Vec<_> = numbers.into_iter().collect();
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u16::to_string).collect(),
    });
    runs.collect::<Vec<_>>().join(", ")
}

/// Splits text at commas and spaces. A JSON array of strings gives the same words.
pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| ",[]\"".contains(c) || c.is_whitespace()).filter(|item| !item.is_empty())
}

/// Returns the name that a variant without fields has in JSON.
pub fn json_name(variant: impl serde::Serialize) -> String {
    serde_json::to_value(variant).ok().and_then(|name| name.as_str().map(String::from)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str =
        "\0\n\r\t\x1b\x7f\u{85}\u{9b}\u{61c}\u{200b}\u{200f}\u{2028}\u{202e}\u{2066}\u{feff}\u{e0041}";
    const HARMLESS: &str = r#"shop/wéb 日本 🙂 "a" 'b' \ ../"#;

    #[test]
    fn unprintable_characters_are_replaced() {
        assert_eq!(printable(HOSTILE), "?".repeat(HOSTILE.chars().count()));
        assert_eq!(printable(HARMLESS), HARMLESS);
    }

    #[test]
    fn printable_json_keeps_the_value_and_the_line_breaks() {
        let value = serde_json::json!({ HOSTILE: [HOSTILE, HARMLESS] });
        let json = printable_json(&format!("{value:#}"));
        assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap(), value);
        assert_eq!(json.lines().filter(|line| printable(line) == *line).count(), 6);
    }

    #[test]
    fn consecutive_numbers_become_a_range() {
        assert_eq!(ranges([0, 2, 3, 4, 7, 8]), "0, 2-4, 7-8");
    }

    #[test]
    fn a_long_text_keeps_both_ends() {
        assert_eq!(shortened("abcd", 4), "abcd");
        assert_eq!(shortened(&format!("a{}z", "é".repeat(100)), 8), "aé[196 bytes left out]éz");
    }
}
