//! One figure of each recent run, as bars.

use maud::{Markup, html};
use rowferry_proto::v1;

use crate::widgets::{exactly, state};

pub(crate) const BARS: usize = 30;
const HEIGHT: f64 = 72.0;

/// `runs` are newest first. `figure` gives a value, and that in words.
pub(crate) fn bars(title: &str, runs: &[v1::Run], figure: impl Fn(&v1::Run) -> (f64, String)) -> Markup {
    let (most, words) = runs.iter().map(&figure).max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
    let slot = 100.0 / runs.len().max(BARS / 3) as f64;
    html! { figure {
        figcaption { (title) span.quiet { "up to " (words) } }
        svg.chart width="100%" height=(HEIGHT) role="img" aria-label={ (title) ", from the oldest run to the newest" } {
            @for (place, run) in runs.iter().rev().enumerate() {
                @let (value, words) = figure(run);
                @let height = (value / most * HEIGHT).max(3.0);
                a href={ "/runs/" (run.run) } tabindex="-1" {
                    title { (words) ", " (state(run)) ", " (exactly(run.started_at)) }
                    rect.(state(run)) x=(format!("{:.2}%", place as f64 * slot)) width=(format!("{:.2}%", slot * 0.75)) y=(HEIGHT - height) height=(height) rx="1.5" {}
                }
            }
        }
    } }
}
