//! Formatting and printing the commands' output: tables, problems, notices and JSON.

use std::io::Write;
use std::os::fd::AsFd;

use anstyle::AnsiColor;
use eniac_model::Problem;
pub use eniac_model::text::{printable, printable_json};
use serde::Serialize;
use tabwriter::TabWriter;

use crate::width;

pub type Rows = Vec<Vec<String>>;

/// Returns the number of columns of the terminal at standard output, if there is one.
pub fn terminal_width() -> Option<usize> {
    width_of(std::io::stdout())
}

fn width_of(stream: impl AsFd) -> Option<usize> {
    terminal_size::terminal_size_of(stream).map(|(width, _)| width.0.into())
}

/// Aligns `rows` under the space-separated `headings`. A table without rows is an empty string.
pub fn table(headings: &str, rows: Rows) -> String {
    table_within(headings, rows, terminal_width())
}

/// If the columns cannot be made to fit, each row becomes a line in which every cell follows its heading.
fn table_within(headings: &str, rows: Rows, width: Option<usize>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let rows = with_headings(headings, rows);
    let Some(fitted) = width.map_or_else(|| Some(rows.clone()), |width| width::wrap_cells(&rows, width))
    else {
        let labelled = |row: &Vec<String>| {
            let cells = rows[0].iter().zip(row).map(|(heading, cell)| format!("{heading}={cell}"));
            cells.collect::<Vec<_>>().join("  ") + "\n"
        };
        return rows[1..].iter().map(labelled).collect();
    };
    columns(&fitted)
}

/// Like [`table`], but shortens long cells so that each row is one line.
pub fn compact_table(headings: &str, rows: Rows, width: Option<usize>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let mut rows = with_headings(headings, rows);
    width.inspect(|width| width::shorten_cells(&mut rows, *width));
    columns(&rows)
}

/// Aligns rows that have no headings.
pub fn align(rows: Rows) -> String {
    let rows = printable_rows(rows);
    columns(&terminal_width().and_then(|width| width::wrap_cells(&rows, width)).unwrap_or(rows))
}

fn with_headings(headings: &str, rows: Rows) -> Rows {
    printable_rows([headings.split(' ').map(String::from).collect()].into_iter().chain(rows).collect())
}

fn printable_rows(rows: Rows) -> Rows {
    rows.iter().map(|row| row.iter().map(|cell| printable(cell)).collect()).collect()
}

fn columns(rows: &Rows) -> String {
    let text: String = rows.iter().map(|row| row.join("\t") + "\n").collect();
    let mut writer = TabWriter::new(Vec::new()).padding(width::GAP);
    let aligned = writer
        .write_all(text.as_bytes())
        .ok()
        .and_then(|()| String::from_utf8(writer.into_inner().ok()?).ok());
    aligned.unwrap_or(text).lines().map(|line| line.trim_end().to_owned() + "\n").collect()
}

/// Merges neighbouring rows that have equal cells. `head` makes each merged row's first cell from the keys of its rows.
pub fn fold<K: Clone, const N: usize>(rows: Vec<(K, [String; N])>, head: impl Fn(Vec<K>) -> String) -> Rows {
    let runs = rows.chunk_by(|a, b| a.1 == b.1);
    runs.map(|run| {
        [head(run.iter().map(|row| row.0.clone()).collect())].into_iter().chain(run[0].1.clone()).collect()
    })
    .collect()
}

/// Joins the sections that are not empty, with a blank line between them.
pub fn sections(sections: impl IntoIterator<Item = String>) -> String {
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

/// Formats each problem or notice as its cause after `label`, with its fix on the next line.
pub fn remarks(label: &str, list: &[Problem]) -> String {
    list.iter()
        .map(|problem| {
            format!("{label}: {}\n  Fix: {}\n", printable(&problem.cause), printable(&problem.fix))
        })
        .collect()
}

/// Formats a rate in bits per second, such as `500M` or `12.5G`.
pub fn rate(bits: u64) -> String {
    if bits < 1_000_000_000 { format!("{}M", bits as f64 / 1e6) } else { format!("{}G", bits as f64 / 1e9) }
}

/// Formats an amount with three digits and a decimal prefix, such as `7`, `6.70M` or `199M`.
pub fn amount(value: u64) -> String {
    let mut scaled = value as f64;
    let mut prefixes = ["k", "M", "G", "T", "P", "E"].into_iter();
    let mut prefix = "";
    while scaled >= 999.5 {
        scaled /= 1000.0;
        prefix = prefixes.next().unwrap_or_default();
    }
    let decimals =
        if prefix.is_empty() { 0 } else { usize::from(scaled < 99.95) + usize::from(scaled < 9.995) };
    format!("{scaled:.decimals$}{prefix}")
}

pub fn paint(colour: AnsiColor, text: &str) -> String {
    let style = colour.on_default().bold();
    format!("{style}{text}{style:#}")
}

pub fn json(value: &impl Serialize) -> Result<String, Problem> {
    let unwritable =
        |error| Problem::new(format!("the JSON cannot be written: {error}"), "Report this as a bug.");
    serde_json::to_string_pretty(value).map(|json| printable_json(&json) + "\n").map_err(unwritable)
}

/// Formats one line of a stream of JSON objects.
pub fn json_line(value: &impl Serialize) -> String {
    printable_json(&serde_json::to_string(value).unwrap_or_default()) + "\n"
}

/// Prints a command's result, either as JSON or as the text that `render` makes of it.
pub fn print_report<T: Serialize>(
    report: &T,
    as_json: bool,
    render: impl FnOnce(&T) -> String,
) -> Result<(), Problem> {
    if as_json {
        print_data(&json(report)?)
    } else {
        print(&render(report))
    };
    Ok(())
}

/// Prints text to standard output. On a terminal it has colours, and long lines are wrapped. Returns false if the
/// reader has closed the pipe, as `head` does, which is not an error.
pub fn print(text: &str) -> bool {
    terminal_width().map_or_else(|| print_data(text), |width| print_data(&width::wrap(text, width)))
}

/// Like [`print`], for JSON, YAML or a script, which a new line break would damage.
pub fn print_data(text: &str) -> bool {
    let mut out = anstream::stdout();
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).is_ok()
}

/// Prints to standard error. Unlike `eprintln!`, it does not panic if the terminal or the pipe is closed.
pub fn note(text: &str) {
    let lines: String = text.lines().map(|line| printable(line) + "\n").collect();
    let fitted = width_of(std::io::stderr()).map(|width| width::wrap(&lines, width));
    let _ = std::io::stderr().write_all(fitted.unwrap_or(lines).as_bytes());
}

/// Asks a question on the terminal. Returns true only for "y" or "yes".
pub fn confirms(question: &str) -> bool {
    note(&format!("{question} [y/N]"));
    let answer = std::io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    ["y", "yes"].iter().any(|yes| yes.eq_ignore_ascii_case(answer.trim()))
}

/// Like [`clap::Error::exit`], which does not wrap an error, or a long word in the help.
pub fn exit_with(error: &clap::Error) -> ! {
    if error.use_stderr() {
        note(&error.to_string());
    } else {
        print(&error.render().ansi().to_string());
    }
    std::process::exit(error.exit_code())
}

pub fn print_error(problem: &Problem) {
    note(&format!("error: {}\n  fix: {}", printable(&problem.cause), printable(&problem.fix)));
}

/// Names a pool in a table. No ENIConfig has brackets in its name.
pub fn pool_name(team: Option<&str>) -> String {
    team.unwrap_or("(default)").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_amount_has_at_most_five_characters() {
        let amounts = [0, 999, 1000, 6_700_000, 99_960_000, 999_600_000, u64::MAX].map(amount);
        assert_eq!(amounts, ["0", "999", "1.00k", "6.70M", "100M", "1.00G", "18.4E"]);
    }

    #[test]
    fn a_table_that_cannot_fit_labels_each_cell() {
        let rows = || vec![vec!["eni-0123456789abcdef0".into(), "subnet-0123456789abcdef0".into()]];
        let within = |width| table_within("ENI SUBNET", rows(), Some(width));
        assert_eq!(
            within(47),
            "ENI                    SUBNET\neni-0123456789abcdef0  subnet-0123456789abcdef0\n"
        );
        assert_eq!(within(46), "ENI=eni-0123456789abcdef0  SUBNET=subnet-0123456789abcdef0\n");
    }
}
