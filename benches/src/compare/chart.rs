//! Draws the SVG chart, which has a panel for each workload and a bar for each contender.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::contender::{Contender, Lock};
use super::open_loop::results::RateResults;
use super::results::{ContenderResults, Sample, WorkloadResults};
use super::workload::Workload;
use crate::table::{number, whole};

const PANEL_WIDTH: i32 = 560;
const TITLE_HEIGHT: i32 = 44;
const ROW_HEIGHT: i32 = 18;
const BAR_START: i32 = 205;
const BAR_LENGTH: f64 = 135.0;
/// The right edges of the two columns of waits.
const WAIT_ENDS: [i32; 2] = [PANEL_WIDTH - 88, PANEL_WIDTH - 16];

/// The rates at which the open loop's panel shows the p99 wait.
const SHOWN_RATES: [u32; 2] = [1_000, 4_000];

const TEXT_COLOUR: RGBColor = RGBColor(31, 35, 40);
const DISTLOCK_COLOUR: RGBColor = RGBColor(9, 105, 218);
const PEER_COLOUR: RGBColor = RGBColor(140, 149, 159);
const LIMIT_COLOUR: RGBColor = RGBColor(208, 215, 222);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

struct Panel {
    title: &'static str,
    bar_heading: &'static str,
    wait_headings: [String; 2],
    rows: Vec<Row>,
}

struct Row {
    contender: Contender,
    /// The length of the bar, or `None` if the contender did not run.
    rate: Option<f64>,
    waits_ms: [Option<f64>; 2],
}

impl Panel {
    fn of_workload(result: &WorkloadResults) -> Self {
        let row = |entry: &ContenderResults| {
            let median = |figure: fn(&Sample) -> f64| entry.has_run().then(|| entry.median(figure));
            Row {
                contender: entry.contender,
                rate: median(|s| s.throughput),
                // A task that monopolizes the key makes most of the calls, so p99 alone can hide
                // starvation.
                waits_ms: [median(|s| s.p99_ms), median(|s| s.worst_ms)],
            }
        };
        Self {
            title: result.workload.title(),
            bar_heading: "locks per second",
            wait_headings: ["p99 wait", "worst"].map(String::from),
            rows: result.entries.iter().map(row).collect(),
        }
    }

    fn of_open_loop(results: &[RateResults]) -> Self {
        let row = |entry: &RateResults| Row {
            contender: entry.contender,
            rate: (entry.missing_tool.is_none())
                .then(|| entry.highest_rate().map_or(0.0, f64::from)),
            waits_ms: SHOWN_RATES.map(|rate| entry.p99_ms(rate)),
        };
        let [low, high] = SHOWN_RATES.map(|rate| whole(rate.into()));
        Self {
            title: Workload::OpenLoop.title(),
            bar_heading: "highest rate sustained",
            wait_headings: [format!("p99 at {low}/s"), format!("at {high}/s")],
            rows: results.iter().map(row).collect(),
        }
    }
}

pub fn draw(results: &[WorkloadResults], open_loop: &[RateResults], path: &Path) -> Result<()> {
    let mut panels = Vec::from_iter(results.iter().map(Panel::of_workload));
    panels.extend((!open_loop.is_empty()).then(|| Panel::of_open_loop(open_loop)));
    let height = |pair: &[Panel]| {
        let rows = pair.iter().map(|panel| panel.rows.len()).max();
        TITLE_HEIGHT + ROW_HEIGHT * (rows.unwrap_or(0) as i32 + 1)
    };
    let size = (
        PANEL_WIDTH as u32 * panels.len().min(2) as u32,
        panels.chunks(2).map(height).sum::<i32>() as u32,
    );
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder)?;
    }
    let root = SVGBackend::new(path, size).into_drawing_area();
    // An opaque background keeps the chart readable on a dark page.
    root.fill(&WHITE)?;
    let mut top = 0;
    for pair in panels.chunks(2) {
        for (panel, left) in pair.iter().zip([0, PANEL_WIDTH]) {
            draw_panel(&root.margin(top, 0, left, 0), panel)?;
        }
        top += height(pair);
    }
    Ok(root.present()?)
}

fn draw_panel(area: &Area, panel: &Panel) -> Result<()> {
    let text = |text: &str, at, side, style| {
        let font = ("sans-serif", 14, style).into_font().color(&TEXT_COLOUR);
        area.draw_text(text, &font.pos(Pos::new(side, VPos::Center)), at)
    };
    let title = ("sans-serif", 17, FontStyle::Bold)
        .into_font()
        .color(&TEXT_COLOUR);
    area.draw_text(panel.title, &title, (12, 8))?;
    text(
        panel.bar_heading,
        (BAR_START, 35),
        HPos::Left,
        FontStyle::Italic,
    )?;
    for (heading, end) in panel.wait_headings.iter().zip(WAIT_ENDS) {
        text(heading, (end, 35), HPos::Right, FontStyle::Italic)?;
    }

    let rate = |entry: &Row| entry.rate.unwrap_or(0.0);
    let mut entries: Vec<_> = panel.rows.iter().collect();
    entries.sort_by(|a, b| rate(b).total_cmp(&rate(a)));
    for (entry, row) in entries.iter().zip(0..) {
        let y = TITLE_HEIGHT + row * ROW_HEIGHT + ROW_HEIGHT / 2;
        let (colour, style) = match entry.contender.lock {
            lock if lock.is_distlock() => (DISTLOCK_COLOUR, FontStyle::Bold),
            Lock::LocalMutex => (LIMIT_COLOUR, FontStyle::Italic),
            _ => (PEER_COLOUR, FontStyle::Normal),
        };
        text(
            &entry.contender.label(),
            (BAR_START - 8, y),
            HPos::Right,
            style,
        )?;
        if entry.rate.is_none() {
            text("not run", (BAR_START, y), HPos::Left, style)?;
            continue;
        }
        let end = BAR_START + (BAR_LENGTH * rate(entry) / rate(entries[0])) as i32;
        area.draw(&Rectangle::new(
            [(BAR_START, y - 6), (end, y + 6)],
            colour.filled(),
        ))?;
        text(&whole(rate(entry)), (end + 5, y), HPos::Left, style)?;
        for (wait, end) in entry.waits_ms.into_iter().zip(WAIT_ENDS) {
            let wait = wait.map_or("–".to_owned(), |wait| format!("{} ms", number(wait)));
            text(&wait, (end, y), HPos::Right, style)?;
        }
    }
    Ok(())
}
