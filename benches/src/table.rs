//! Prints Markdown tables and formats the numbers in them.

/// Prints a title and a header. Columns are separated by `" | "`.
pub fn begin(title: &str, columns: &str) {
    let rule = " ---: |".repeat(columns.matches('|').count());
    println!("\n### {title}\n\n| {columns} |\n| --- |{rule}");
}

pub fn row(cells: &[String]) {
    println!("| {} |", cells.join(" | "));
}

/// Formats a value below 10 with two decimals, one below 100 with one, and others with [`whole`].
pub fn number(value: f64) -> String {
    match value.abs() {
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => whole(value),
    }
}

/// Rounds to a whole number, with commas between the thousands.
pub fn whole(value: f64) -> String {
    let mut text = format!("{value:.0}");
    let first = usize::from(text.starts_with('-')) + 1;
    for at in (first..text.len().saturating_sub(2)).rev().step_by(3) {
        text.insert(at, ',');
    }
    text
}
