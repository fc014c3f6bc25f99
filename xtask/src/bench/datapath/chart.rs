//! Draws an SVG chart with one bar for each contender (a setup that the benchmark compares). The chart has no
//! background, and its colours are legible on both light and dark pages.

use anyhow::{Context, Result};

use super::contenders::{Contender, Kind};
use crate::bench::figures::Figures;

const WIDTH: usize = 720;
const TOP_MARGIN: usize = 58;
const ROW_HEIGHT: usize = 28;
const BARS_START: usize = 220;
const MAX_BAR_LENGTH: f64 = 440.0;
const TEXT_COLOUR: &str = "#768390";

pub fn render(figures: &Figures) -> Result<String> {
    let mut contenders = Contender::all(figures)?;
    // The number of Services does not affect an open connection.
    contenders
        .retain(|contender| !matches!(contender.kind, Kind::Iptables | Kind::Nftables | Kind::Services));
    let costs: Option<Vec<_>> = contenders.iter().map(cost).collect();
    let costs = costs.context("the chart needs the workload request, in the cases vpc, snat and service")?;
    let scale = MAX_BAR_LENGTH / costs.iter().copied().fold(0.0, f64::max);
    let bars = contenders.iter().zip(&costs).enumerate();
    let bars: String = bars.map(|(row, (contender, cost))| bar(row, contender, *cost, scale)).collect();

    let text = |key| figures.get(key).and_then(|value| value.as_str()).map(escape).unwrap_or_default();
    let kernel = text("kernel");
    let cpu = text("cpu");
    let height = TOP_MARGIN + ROW_HEIGHT * contenders.len() + 4;
    let title = "µs of CPU for a 64-byte TCP request and reply";
    Ok(format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img" font-family="Helvetica, Arial, sans-serif" font-size="14" fill="{TEXT_COLOUR}">
  <title>{title}</title>
  <text x="8" y="20" font-size="16" font-weight="bold">{title}</text>
  <text x="8" y="40" font-size="12">Less is better. Mean of the in-VPC, SNAT and Service medians. Linux {kernel}, {cpu}.</text>
{bars}</svg>
"#
    ))
}

/// The mean of the median request times to three destinations: in the VPC, through SNAT and through a Service. The bare
/// veth has no Service, so its in-VPC figure counts twice, as it does in the ratios.
fn cost(contender: &Contender) -> Option<f64> {
    let cases = ["vpc", "snat", if contender.kind == Kind::Bare { "vpc" } else { "service" }];
    let medians = cases.iter().map(|case| Some(contender.quartiles("request", case)?.median));
    Some(medians.sum::<Option<f64>>()? / cases.len() as f64)
}

fn bar(row: usize, contender: &Contender, cost: f64, scale: f64) -> String {
    let colour = match contender.kind {
        Kind::Bare => "#8b949e",
        Kind::Rules | Kind::Iptables | Kind::Nftables => "#d9822b",
        Kind::Stack => "#7fb0e0",
        Kind::Cache | Kind::Services | Kind::Policy => "#2f7fd8",
    };
    let top = TOP_MARGIN + ROW_HEIGHT * row;
    let length = (cost * scale).round() as usize;
    let label = contender.label();
    let baseline = top + 15;
    let label_end = BARS_START - 10;
    let value_start = BARS_START + length + 8;
    format!(
        r#"  <text x="{label_end}" y="{baseline}" text-anchor="end">{label}</text>
  <rect x="{BARS_START}" y="{top}" width="{length}" height="20" rx="2" fill="{colour}"/>
  <text x="{value_start}" y="{baseline}" font-weight="bold">{cost:.1}</text>
"#
    )
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
