//! Fits text and tables to a terminal's width.

use textwrap::core::display_width;
use textwrap::{Options, WordSeparator, WordSplitter};

/// The spaces between two columns.
pub const GAP: usize = 2;
/// A column is not made narrower than this.
const MIN_COLUMN: usize = 12;

/// A line breaks only at a space, so that an id or an address stays whole unless it is wider than the line.
fn options<'a>(width: usize) -> Options<'a> {
    Options::new(width).word_separator(WordSeparator::AsciiSpace).word_splitter(WordSplitter::NoHyphenation)
}

/// Wraps the lines that are too long, and indents their continuations.
pub fn wrap(text: &str, width: usize) -> String {
    let wrap_line = |line: &str| {
        let Some(content) =
            Some(line.trim_end_matches('\n')).filter(|content| display_width(content) > width)
        else {
            return line.to_owned();
        };
        let indent = " ".repeat((content.len() - content.trim_start_matches(' ').len() + 2).min(width / 2));
        textwrap::fill(content, options(width).subsequent_indent(&indent)) + &line[content.len()..]
    };
    text.split_inclusive('\n').map(wrap_line).collect()
}

/// Returns each column's greatest `measure` of a cell.
fn column_widths(rows: &[Vec<String>], measure: impl Fn(&str) -> usize) -> Vec<usize> {
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let widest =
        |column| rows.iter().filter_map(|row| row.get(column)).map(|cell: &String| measure(cell)).max();
    // The aligner makes every column at least two characters wide.
    (0..columns).map(|column| widest(column).unwrap_or(0).max(2)).collect()
}

/// Narrows the widest columns until the table fits, or each column is at its minimum. Returns whether it fits.
fn narrow(widths: &mut [usize], minimums: &[usize], width: usize) -> bool {
    let total = widths.iter().sum::<usize>() + GAP * widths.len().saturating_sub(1);
    for _ in width..total {
        let candidates = widths.iter_mut().zip(minimums).filter(|(width, minimum)| **width > **minimum);
        let Some(widest) = candidates.map(|(width, _)| width).max() else { return false };
        *widest -= 1;
    }
    true
}

/// Wraps cells onto further rows. Returns `None` if the table could fit only with broken words.
pub fn wrap_cells(rows: &[Vec<String>], width: usize) -> Option<Vec<Vec<String>>> {
    let mut widths = column_widths(rows, display_width);
    let longest_word = |cell: &str| cell.split(' ').map(display_width).max().unwrap_or(0).max(MIN_COLUMN);
    if !narrow(&mut widths, &column_widths(rows, longest_word), width) {
        return None;
    }
    let wrap_row = |row: &Vec<String>| {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, width)| textwrap::wrap(cell, options(*width))).collect();
        let line = |number| {
            cells.iter().map(|lines| lines.get(number).map(ToString::to_string).unwrap_or_default()).collect()
        };
        (0..cells.iter().map(Vec::len).max().unwrap_or(0)).map(line).collect::<Vec<_>>()
    };
    Some(rows.iter().flat_map(wrap_row).collect())
}

/// Shortens the cells of the widest columns, so that each row stays on one line.
pub fn shorten_cells(rows: &mut [Vec<String>], width: usize) {
    let mut widths = column_widths(rows, display_width);
    let minimums = vec![MIN_COLUMN; widths.len()];
    narrow(&mut widths, &minimums, width);
    for (cell, width) in rows.iter_mut().flat_map(|row| row.iter_mut().zip(&widths)) {
        if display_width(cell) > *width {
            // Pods of one workload differ at the end of their names, so the middle is left out.
            let head = start_of(cell.chars(), (width - 1) / 2);
            let tail = start_of(cell.chars().rev(), width / 2);
            *cell = head.chars().chain(['~']).chain(tail.chars().rev()).collect();
        }
    }
}

/// Returns as many characters as fit in `width` columns.
pub fn start_of(characters: impl Iterator<Item = char>, width: usize) -> String {
    let mut used = 0;
    let fits = |character: &char| {
        used += display_width(character.encode_utf8(&mut [0; 4]));
        used <= width
    };
    characters.take_while(fits).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(rows: &[&[&str]]) -> Vec<Vec<String>> {
        rows.iter().map(|row| row.iter().map(ToString::to_string).collect()).collect()
    }

    #[test]
    fn a_long_line_is_wrapped_at_spaces_and_a_short_one_is_unchanged() {
        assert_eq!(wrap("a  b\n  Fix: run eni-0123 again\n", 18), "a  b\n  Fix: run\n    eni-0123 again\n");
    }

    #[test]
    fn colours_take_no_columns_and_wide_characters_take_two() {
        let coloured = "\x1b[1m\x1b[31mred\x1b[0m word\n";
        assert_eq!(wrap(coloured, 8), coloured);
        assert_eq!(wrap("日本語 日本語", 8), "日本語\n  日本語");
    }

    #[test]
    fn cells_are_wrapped_unless_a_word_would_break() {
        let table = rows(&[&["eni-0123456789abcdef0", "the link has no carrier"]]);
        let wrapped = rows(&[&["eni-0123456789abcdef0", "the link has"], &["", "no carrier"]]);
        assert_eq!(wrap_cells(&table, 36), Some(wrapped));
        assert_eq!(wrap_cells(&table, 30), None);
    }

    #[test]
    fn a_shortened_name_keeps_both_ends() {
        let mut table = rows(&[&["training/resnet-worker-17", "12G"]]);
        shorten_cells(&mut table, 20);
        assert_eq!(table, rows(&[&["trainin~rker-17", "12G"]]));
    }
}
