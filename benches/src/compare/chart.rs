//! Draws the SVG chart, which has a panel for each workload and a bar for each contender.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::contender::Lock;
use super::results::{ContenderResults, WorkloadResults};
use crate::table::{number, whole};

const PANEL_WIDTH: i32 = 560;
const TITLE_HEIGHT: i32 = 44;
const ROW_HEIGHT: i32 = 18;
const BAR_START: i32 = 205;
const BAR_LENGTH: f64 = 135.0;
const WORST_END: i32 = PANEL_WIDTH - 16;
const P99_END: i32 = WORST_END - 72;

const TEXT_COLOUR: RGBColor = RGBColor(31, 35, 40);
const DISTLOCK_COLOUR: RGBColor = RGBColor(9, 105, 218);
const PEER_COLOUR: RGBColor = RGBColor(140, 149, 159);
const LIMIT_COLOUR: RGBColor = RGBColor(208, 215, 222);

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub fn draw(results: &[WorkloadResults], path: &Path) -> Result<()> {
    let height = |pair: &[WorkloadResults]| {
        let rows = pair.iter().map(|result| result.entries.len()).max();
        TITLE_HEIGHT + ROW_HEIGHT * (rows.unwrap_or(0) as i32 + 1)
    };
    let size = (
        PANEL_WIDTH as u32 * results.len().min(2) as u32,
        results.chunks(2).map(height).sum::<i32>() as u32,
    );
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder)?;
    }
    let root = SVGBackend::new(path, size).into_drawing_area();
    // An opaque background keeps the chart readable on a dark page.
    root.fill(&WHITE)?;
    let mut top = 0;
    for pair in results.chunks(2) {
        for (result, left) in pair.iter().zip([0, PANEL_WIDTH]) {
            panel(&root.margin(top, 0, left, 0), result)?;
        }
        top += height(pair);
    }
    Ok(root.present()?)
}

fn panel(area: &Area, result: &WorkloadResults) -> Result<()> {
    let text = |text: &str, at, side, style| {
        let font = ("sans-serif", 14, style).into_font().color(&TEXT_COLOUR);
        area.draw_text(text, &font.pos(Pos::new(side, VPos::Center)), at)
    };
    let title = ("sans-serif", 17, FontStyle::Bold)
        .into_font()
        .color(&TEXT_COLOUR);
    area.draw_text(result.workload.title(), &title, (12, 8))?;
    text(
        "locks per second",
        (BAR_START, 35),
        HPos::Left,
        FontStyle::Italic,
    )?;
    text("p99 wait", (P99_END, 35), HPos::Right, FontStyle::Italic)?;
    text("worst", (WORST_END, 35), HPos::Right, FontStyle::Italic)?;

    let rate = |entry: &ContenderResults| match entry.has_run() {
        true => entry.median(|s| s.throughput),
        false => 0.0,
    };
    let mut entries: Vec<_> = result.entries.iter().collect();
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
        if !entry.has_run() {
            text("not run", (BAR_START, y), HPos::Left, style)?;
            continue;
        }
        let end = BAR_START + (BAR_LENGTH * rate(entry) / rate(entries[0])) as i32;
        area.draw(&Rectangle::new(
            [(BAR_START, y - 6), (end, y + 6)],
            colour.filled(),
        ))?;
        text(&whole(rate(entry)), (end + 5, y), HPos::Left, style)?;
        let p99 = format!("{} ms", number(entry.median(|s| s.p99_ms)));
        text(&p99, (P99_END, y), HPos::Right, style)?;
        // A task that monopolizes the key makes most of the calls, so p99 alone can hide
        // starvation.
        let worst = format!("{} ms", number(entry.median(|s| s.worst_ms)));
        text(&worst, (WORST_END, y), HPos::Right, style)?;
    }
    Ok(())
}
