//! Tables and remarks, for a terminal.

use std::io::Write;

use eniac_cni::protocol::Problem;
use tabwriter::TabWriter;

pub type Rows = Vec<Vec<String>>;

pub fn table(headings: &str, rows: Rows) -> String {
    if rows.is_empty() {
        return String::new();
    }
    align([headings.split(' ').map(String::from).collect()].into_iter().chain(rows).collect())
}

pub fn align(rows: Rows) -> String {
    let text: String = rows
        .iter()
        .map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>().join("\t") + "\n")
        .collect();
    let mut writer = TabWriter::new(Vec::new());
    let aligned = writer
        .write_all(text.as_bytes())
        .ok()
        .and_then(|()| String::from_utf8(writer.into_inner().ok()?).ok());
    aligned.unwrap_or(text)
}

/// Joins neighbouring rows with equal cells, and heads each with its rows' keys.
pub fn fold<K: Clone, const N: usize>(rows: Vec<(K, [String; N])>, head: impl Fn(Vec<K>) -> String) -> Rows {
    let runs = rows.chunk_by(|a, b| a.1 == b.1);
    runs.map(|run| {
        [head(run.iter().map(|row| row.0.clone()).collect())].into_iter().chain(run[0].1.clone()).collect()
    })
    .collect()
}

pub fn sections(sections: impl IntoIterator<Item = String>) -> String {
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

pub fn remarks(label: &str, list: &[Problem]) -> String {
    list.iter()
        .map(|it| format!("{label}: {}\n  Fix: {}\n", printable(&it.cause), printable(&it.fix)))
        .collect()
}

/// Names and messages come from outside, and must not drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "?")
}

/// Styles reach only a terminal. A reader that has seen enough, such as `head`, is no failure.
pub fn print(text: &str) {
    let _ = anstream::stdout().write_all(text.as_bytes());
}

pub fn print_error(problem: &Problem) {
    eprintln!("error: {}\n  fix: {}", problem.cause, problem.fix);
}
