//! SVG bar charts: one file for each workload, and one for the verdicts.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::figures::{Metric, number};
use crate::goals::Verdict;
use crate::session::Outcome;

const OURS: RGBColor = RGBColor(0x1f, 0x6f, 0xb5);
const OTHERS: RGBColor = RGBColor(0x9a, 0xa3, 0xab);
const MISSED: RGBColor = RGBColor(0xd5, 0x5e, 0x00);
const ROW_PIXELS: u32 = 22;
const TITLE_PIXELS: u32 = 44;
const WIDTH_PIXELS: u32 = 900;

struct Bar {
    label: String,
    length: f64,
    note: String,
    colour: RGBColor,
}

/// Draws labelled horizontal bars from zero, and a line across them at `mark`.
fn draw_bars(
    area: &DrawingArea<SVGBackend, Shift>,
    title: &str,
    bars: &[Bar],
    mark: Option<f64>,
) -> Result<()> {
    let widest = |text: fn(&Bar) -> &String| {
        bars.iter().map(|bar| text(bar).chars().count() as i32 * 7 + 16).max().unwrap_or(0)
    };
    let left = widest(|bar| &bar.label);
    let span = (area.dim_in_pixel().0 as i32 - left - widest(|bar| &bar.note)).max(1);
    let longest = bars.iter().map(|bar| bar.length).chain(mark).fold(f64::MIN_POSITIVE, f64::max);
    let x = |length: f64| left + (length / longest * f64::from(span)) as i32;
    let y = |row: usize| (TITLE_PIXELS + row as u32 * ROW_PIXELS) as i32;
    let font = |size, side| {
        TextStyle::from(("sans-serif", size).into_font()).pos(Pos::new(side, VPos::Center))
    };
    area.draw_text(title, &font(18, HPos::Left), (8, 20))?;
    if let Some(mark) = mark {
        area.draw(&PathElement::new(
            [(x(mark), y(0) - 12), (x(mark), y(bars.len()) - 10)],
            OTHERS,
        ))?;
    }
    for (row, bar) in bars.iter().enumerate() {
        let (end, middle) = (x(bar.length), y(row));
        area.draw(&Rectangle::new([(left, middle - 8), (end, middle + 8)], bar.colour.filled()))?;
        area.draw_text(&bar.label, &font(15, HPos::Right), (left - 6, middle))?;
        area.draw_text(&bar.note, &font(15, HPos::Left), (end.max(mark.map_or(0, x)) + 6, middle))?;
    }
    Ok(())
}

fn canvas(
    path: &Path,
    panel_rows: usize,
    bars: usize,
) -> Result<DrawingArea<SVGBackend<'_>, Shift>> {
    let height = panel_rows as u32 * (TITLE_PIXELS + bars as u32 * ROW_PIXELS);
    let area = SVGBackend::new(path, (WIDTH_PIXELS, height)).into_drawing_area();
    area.fill(&WHITE)?;
    Ok(area)
}

/// One panel for each metric.
pub fn outcome(path: &Path, outcome: &Outcome) -> Result<()> {
    let panel = |metric: Metric| {
        let bars = outcome.entries.iter().filter_map(|entry| {
            let length = metric.over(&entry.rounds)?;
            let ours = entry.rounds.iter().any(|run| run.engine.is_some());
            let colour = if ours { OURS } else { OTHERS };
            Some(Bar { label: entry.contender.clone(), length, note: number(length), colour })
        });
        (format!("{}: {}", outcome.workload, metric.heading()), bars.collect::<Vec<_>>())
    };
    let panels: Vec<_> = Metric::ALL.map(panel).into_iter().filter(|p| !p.1.is_empty()).collect();
    let panel_rows = panels.len().div_ceil(2).max(1);
    let area = canvas(path, panel_rows, outcome.entries.len())?;
    for (area, (title, bars)) in area.split_evenly((panel_rows, 2)).iter().zip(&panels) {
        draw_bars(area, title, bars, None)?;
    }
    Ok(area.present()?)
}

pub fn verdicts(path: &Path, verdicts: &[Verdict]) -> Result<()> {
    /// Longer bars are cut, so that those near their target stay readable.
    const LENGTH_MAX: f64 = 5.0;
    let bar = |verdict: &Verdict| {
        let ratio = verdict.ratio?;
        Some(Bar {
            label: format!("{}, {}", verdict.workload, verdict.metric),
            length: (ratio / verdict.target).min(LENGTH_MAX),
            note: format!("{}x vs {} (target {}x)", number(ratio), verdict.against, verdict.target),
            colour: if verdict.met? { OURS } else { MISSED },
        })
    };
    let bars: Vec<Bar> = verdicts.iter().filter_map(bar).collect();
    let area = canvas(path, 1, bars.len())?;
    let title =
        format!("Ratio over target: the line is the target, bars stop at {LENGTH_MAX} times it");
    draw_bars(&area, &title, &bars, Some(1.0))?;
    Ok(area.present()?)
}
