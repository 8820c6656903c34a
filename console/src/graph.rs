//! Draws a job's flow as SVG.
//!
//! Each host has a horizontal *lane* with its steps as boxes. A step stands one column to the right of the last step
//! that it waits for, and an arrow leads from each of those. All lengths are in pixels.
//!
//! A work table is the stored output of a transfer or a map. A journal reads changes from a database's log, and a
//! cursor reads only the rows that are new since the last run.

use std::ops::Range;

use maud::{Markup, html};
use rowferry_job::{Action, Job, Map, Origin, Step, StepKind, Transfer};
use rowferry_proto::v1::{self, StepState};
use rowferry_proto::word;

const BOX_WIDTH: usize = 176;
const BOX_HEIGHT: usize = 64;
/// The distance from a box's right side to that of its work table, which is drawn as a drum.
const WORK_TABLE_WIDTH: usize = 76;
/// The room between two columns, in which the arrows bend.
const COLUMN_GAP: usize = 44;
const COLUMN_WIDTH: usize = BOX_WIDTH + WORK_TABLE_WIDTH + COLUMN_GAP;
const ROW_HEIGHT: usize = BOX_HEIGHT + 14;
const MARGIN: usize = 16;
const LANE_TITLE_HEIGHT: usize = 32;
const LANE_GAP: usize = 6;
/// A flow whose width is in this range is shrunk to fit the page. A wider flow would become illegible, and scrolls
/// instead.
const SHRINKABLE_WIDTHS: Range<usize> = 1150..1500;

struct Lane {
    host: String,
    top: usize,
    height: usize,
}

#[derive(Clone, Copy, Default)]
struct Point {
    x: usize,
    y: usize,
}

struct FlowLayout {
    lanes: Vec<Lane>,
    /// The top left corner of each step's box, in the order of the job's steps.
    corners: Vec<Point>,
}

/// Gives each host a lane, and each step a column and a row in its host's lane.
fn lay_out(steps: &[Step]) -> FlowLayout {
    let columns = assign_columns(steps);
    let mut hosts = Vec::new();
    for step in steps {
        if !hosts.contains(&step.host()) {
            hosts.push(step.host());
        }
    }

    let mut layout = FlowLayout { lanes: Vec::new(), corners: vec![Point::default(); steps.len()] };
    let mut top = 0;
    for host in hosts {
        let mut rows = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            if step.host() == host {
                let row = take_free_row(&mut rows, occupied_columns(steps, &columns, index));
                layout.corners[index] = Point {
                    x: MARGIN + columns[index] * COLUMN_WIDTH,
                    y: top + LANE_TITLE_HEIGHT + row * ROW_HEIGHT,
                };
            }
        }
        let height = LANE_TITLE_HEIGHT + rows.len() * ROW_HEIGHT;
        layout.lanes.push(Lane { host, top, height });
        top += height + LANE_GAP;
    }
    layout
}

/// Returns each step's column.
fn assign_columns(steps: &[Step]) -> Vec<usize> {
    let mut columns = vec![0; steps.len()];
    // One pass is not enough, because `after` may name a later step.
    for _pass in 0..steps.len() {
        for (index, step) in steps.iter().enumerate() {
            columns[index] = step.needs.iter().map(|need| columns[*need] + 1).max().unwrap_or(0);
        }
    }
    columns
}

/// Returns the columns that a step takes up in its row. Its arrows run along that row up to the last step that needs
/// it, so no other box may stand there.
fn occupied_columns(steps: &[Step], columns: &[usize], index: usize) -> Range<usize> {
    let followers = steps.iter().zip(columns).filter(|(other, _)| other.needs.contains(&index));
    let end = followers.map(|(_, column)| *column).max().unwrap_or(columns[index] + 1);
    columns[index]..end
}

/// Takes the `wanted` columns in the first of a lane's rows that has them free, or in a new row, and returns its index.
/// `rows` has the columns that are taken in each row.
fn take_free_row(rows: &mut Vec<Vec<Range<usize>>>, wanted: Range<usize>) -> usize {
    for (index, row) in rows.iter_mut().enumerate() {
        if row.iter().all(|taken| taken.end <= wanted.start || wanted.end <= taken.start) {
            row.push(wanted);
            return index;
        }
    }
    rows.push(vec![wanted]);
    rows.len() - 1
}

/// Says in a word what a step's work table holds: a journal's changes, the new rows of a cursor, or all rows.
pub(crate) fn work_table_contents(step: &Step) -> &'static str {
    if step.has_changes {
        "changes"
    } else if step.cursors.is_empty() {
        "full"
    } else {
        "delta"
    }
}

/// Returns the last line of a step's box, which says what the step reads, computes or writes.
fn caption(step: &Step) -> String {
    match &step.action {
        Action::Map(Map::Sql { .. }) => "SQL".into(),
        Action::Map(Map::Shape { .. }) => "set, where".into(),
        Action::Map(Map::Route(routing)) => format!("route: {}", routing.column),
        Action::Transfer(Transfer { connection, origin: Origin::Output, .. }) => connection.clone(),
        action => {
            let connection = action.connection().unwrap_or_default();
            format!("{connection}: {}", action.table().as_deref().unwrap_or("query"))
        }
    }
}

fn shorten(text: &str, max_chars: usize) -> String {
    if text.chars().count() <= max_chars {
        text.into()
    } else {
        text.chars().take(max_chars - 1).chain(['…']).collect()
    }
}

/// Returns the state to show for a step, or nothing without a run. A step has an entry in the run's `steps` for each of
/// its agents and tables, and the state that matters most among them wins.
fn step_state(step: &Step, run: Option<&v1::Run>) -> String {
    use StepState::{Cancelled, Failed, Pending, Running, Skipped, Succeeded, Unknown, Waiting};
    let Some(run) = run else { return String::new() };
    for state in [Failed, Unknown, Running, Waiting, Pending, Cancelled, Succeeded, Skipped] {
        if run.steps.iter().any(|entry| entry.name == step.name && entry.state() == state) {
            return word(state.as_str_name());
        }
    }
    String::new()
}

/// Draws the flow. The states of `run` give the steps their colours.
pub(crate) fn draw(job: &Job, run: Option<&v1::Run>) -> Markup {
    let steps = &job.steps;
    let FlowLayout { lanes, corners } = lay_out(steps);
    let right_edge = |index: usize| {
        let work_table = if steps[index].action.kind() == StepKind::Load { 0 } else { WORK_TABLE_WIDTH };
        corners[index].x + BOX_WIDTH + work_table
    };
    let outgoing = |index: usize| Point { x: right_edge(index), y: corners[index].y + BOX_HEIGHT / 2 };
    let incoming = |index: usize| Point { x: corners[index].x, y: corners[index].y + BOX_HEIGHT / 2 };
    let width = (0..steps.len()).map(right_edge).max().unwrap_or(0) + MARGIN;
    let height = lanes.last().map_or(0, |lane| lane.top + lane.height);
    let view_box = SHRINKABLE_WIDTHS.contains(&width).then(|| format!("0 0 {width} {height}"));
    html! {
        .scroll.flow role="region" aria-label="Flow" tabindex="0" {
            svg width=(width) height=(height) viewBox=[view_box] {
                @for lane in &lanes {
                    rect.lane y=(lane.top) width="100%" height=(lane.height) {}
                    text.host x=(MARGIN) y=(lane.top + 21) { (lane.host) }
                }
                @for (index, step) in steps.iter().enumerate() {
                    @for need in &step.needs {
                        @let carries_no_rows = step.inputs.iter().all(|input| input.step != *need);
                        path.edge.after[carries_no_rows] d=(arrow_path(outgoing(*need), incoming(index))) {}
                    }
                }
                @for (step, corner) in steps.iter().zip(&corners) {
                    g transform={ "translate(" (corner.x) " " (corner.y) ")" } {
                        @if step.action.kind() != StepKind::Load { (draw_work_table(step)) }
                        (draw_box(&job.name, step, &step_state(step, run)))
                    }
                }
            }
        }
    }
}

/// Returns the SVG path of an arrow. It runs straight up to the gap before its goal's column, and bends there.
fn arrow_path(from: Point, to: Point) -> String {
    let bend = to.x - COLUMN_GAP;
    let straight = format!("M{} {}H{bend}", from.x, from.y);
    let curve = format!("C{} {} {} {} {} {}", bend + 24, from.y, bend + 10, to.y, to.x - 8, to.y);
    let head = format!("H{}m-6 -4l6 4l-6 4", to.x);
    format!("{straight}{curve}{head}")
}

/// Draws the drum to the right of a step's box.
fn draw_work_table(step: &Step) -> Markup {
    html! {
        g.work transform={ "translate(" (BOX_WIDTH) " " (BOX_HEIGHT / 2) ")" } {
            title { "Work table " (step.name) }
            path.edge d="M0 0H16" {}
            path d="M16 -14v28a30 6 0 0 0 60 0v-28a30 6 0 0 0 -60 0a30 6 0 0 0 60 0" {}
            text x="46" y="9" { (work_table_contents(step)) }
        }
    }
}

/// Draws a step's box, which links to the step's page.
fn draw_box(job: &str, step: &Step, state: &str) -> Markup {
    let caption = caption(step);
    let kind = match &step.action {
        Action::Load(load) => load.load_type.name(),
        action => action.kind().name(),
    };
    html! {
        a.node.(state) href={ "/jobs/" (job) "/steps/" (step.name) } aria-label={ "Step " (step.name) " " (state) } {
            title { (step.name) ": " (caption) }
            rect width=(BOX_WIDTH) height=(BOX_HEIGHT) rx="7" {}
            text.kind x="12" y="18" { (kind) }
            text.state x=(BOX_WIDTH - 10) y="18" { (state) }
            text.name x="12" y="37" { (shorten(&step.name, 19)) }
            text.kind x="12" y="54" { (shorten(&caption, 26)) }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_step_stands_in_the_way_of_a_line_that_passes_its_column() {
        let text = "name: job
steps:
- { transfer: items, from: shop, table: t }
- { map: few, where: id > 1 }
- { map: joined, sql: select * from items union all select * from few }
- { load: write, to: shop, type: insert }";
        let job = Job::parse(text).unwrap();
        let column_and_row =
            |Point { x, y }| ((x - MARGIN) / COLUMN_WIDTH, (y - LANE_TITLE_HEIGHT) / ROW_HEIGHT);
        let cells: Vec<_> = lay_out(&job.steps).corners.into_iter().map(column_and_row).collect();
        assert_eq!(cells, [(0, 0), (1, 1), (2, 0), (3, 0)]);
    }
}
