//! The tabs of a step's page that ask the job's agents: four show parts of the step's plan, and one previews its rows.
//!
//! A plan is a dry run that reports a step's columns, options and SQL, and stores nothing.

use maud::{Markup, html};
use rowferry_core::{Code, Result, fault};
use rowferry_job::{Action, Map, Origin, Params, Step, StepKind};
use rowferry_proto::v1::{self, Filling};

use crate::properties::properties_table;
use crate::stored_job;
use crate::visitor::Visitor;
use crate::widgets::{badge, columns_table, placeholder, problem, prose, step_link, table};

/// How many rows the tab Data shows.
const PREVIEW_ROWS: u32 = 50;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tab {
    General,
    /// The step's columns and their types.
    Attributes,
    /// Where each column's values come from.
    Mapping,
    Properties,
    Script,
    Data,
}

impl Tab {
    pub(crate) const ALL: [Self; 6] =
        [Self::General, Self::Attributes, Self::Mapping, Self::Properties, Self::Script, Self::Data];

    /// Finds a tab by its name in upper or lower case. An unknown name gives the first tab.
    pub(crate) fn from_name(name: &str) -> Self {
        Self::ALL.into_iter().find(|tab| tab.name().eq_ignore_ascii_case(name)).unwrap_or(Self::General)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::General => "General",
            Self::Attributes => "Attributes",
            Self::Mapping => "Mapping",
            Self::Properties => "Properties",
            Self::Script => "Script",
            Self::Data => "Data",
        }
    }
}

/// Plans the job, and shows the part of the step's plan that belongs to `tab`. A step has a plan for each of its agents
/// and tables. The field `of` chooses one, and the default is the first that has columns.
pub(crate) async fn plan_tab(
    visitor: &Visitor,
    job: &str,
    step: &Step,
    params: Params,
    tab: Tab,
) -> Result<Markup> {
    let request = v1::PlanJobRequest { job: Some(stored_job::by_name(job)), params };
    let job_plans = visitor.client().plan(request).await?.steps;
    let plans: Vec<_> = job_plans.iter().filter(|plan| plan.name == step.name).collect();
    let chosen = match visitor.field("of").parse() {
        Ok(index) => index,
        Err(_) => plans.iter().position(|plan| !plan.columns.is_empty()).unwrap_or(0),
    };
    let plan =
        plans.get(chosen).ok_or_else(|| fault!(NotFound, "the step has no such agent or table now"))?;
    let content = match tab {
        Tab::Properties => properties_table(step, &plan.options),
        Tab::Script => script_sections(step, generated_sql(&plans, &plan.agent)),
        _ if plan.columns.is_empty() => html! {},
        Tab::Mapping => mapping_table(job, plan),
        _ => columns_table(&plan.columns),
    };
    Ok(html! {
        @if plans.len() > 1 { (plan_chooser(visitor, &plans, chosen)) }
        @if let Some(message) = explain_failure(plan, &job_plans) { (problem(&message)) }
        @for note in &plan.notes { p.quiet { (prose(note)) } }
        (content)
    })
}

/// Makes the form that chooses among the step's plans by agent and table.
fn plan_chooser(visitor: &Visitor, plans: &[&v1::StepPlan], chosen: usize) -> Markup {
    html! { form.row {
        (visitor.hidden_fields("of"))
        label { "Agent and table" select name="of" {
            @for (index, plan) in plans.iter().enumerate() {
                option value=(index) selected[index == chosen] { (plan.agent) " " (plan.table) }
            }
        } }
        button { "Show" }
    } }
}

/// Says why a step could not be planned, if it could not. A step whose input has no plan is merely refused, so then the
/// other step's error is the one that helps.
fn explain_failure(plan: &v1::StepPlan, job_plans: &[v1::StepPlan]) -> Option<String> {
    let mut culprit = plan;
    if plan.error.as_ref()?.code == Code::Refused.name() {
        culprit =
            job_plans.iter().find(|other| other.name != plan.name && other.error.is_some()).unwrap_or(plan);
    }
    Some(format!("step `{}` on `{}`: {}", culprit.name, culprit.agent, culprit.error.as_ref()?.message))
}

/// Lists each column with the source of its values, and the conditions under which a value would be refused.
fn mapping_table(job: &str, plan: &v1::StepPlan) -> Markup {
    let rows = html! { @for column in &plan.columns { tr {
        th scope="row" { (column.name) }
        td { code { (column.r#type) } }
        (source_cells(job, &plan.name, column))
        td.list { (prose(&column.risks.join("; "))) }
    } } };
    html! {
        @if plan.creates_target { p.quiet { "The target does not exist yet. The load will create it." } }
        (table("Mapping", &["Target column", "Type", "Source column", "Source step", "Fails if"], rows))
    }
}

/// Makes the cells "Source column" and "Source step" for a column of `step`.
fn source_cells(job: &str, step: &str, column: &v1::PlannedColumn) -> Markup {
    match column.filling() {
        Filling::Unlinked => html! {
            td colspan="2" { (badge("unlinked")) span.quiet { " a new row gets its default, or NULL" } }
        },
        Filling::Load => html! { td.quiet colspan="2" { "the load keeps this history" } },
        Filling::Database => html! { td.quiet colspan="2" { "the database computes it" } },
        _ if !column.expression.is_empty() => html! {
            td { code { (column.expression) } } td { (step_link(job, step)) }
        },
        _ => html! { td { (column.from_column) } td { (step_link(job, &column.from_step)) } },
    }
}

/// Returns the statements that one agent would run for all of the step's tables.
fn generated_sql(plans: &[&v1::StepPlan], agent: &str) -> String {
    let statements: Vec<_> = plans
        .iter()
        .filter(|plan| plan.agent == agent)
        .flat_map(|plan| &plan.statements)
        .map(|statement| format!("{statement};"))
        .collect();
    statements.join("\n\n")
}

/// Shows the SQL and the Lua that the job file has for the step, and then the SQL that rowferry makes of it.
fn script_sections(step: &Step, generated_sql: String) -> Markup {
    let mut sections = Vec::new();
    match &step.action {
        Action::Transfer(transfer) => {
            if let Origin::Query(query) = &transfer.origin {
                sections.push(("Query", query.clone()));
            }
            sections.push(("Filter", transfer.filter.clone().unwrap_or_default()));
        }
        Action::Map(Map::Sql { query, .. }) => sections.push(("SQL", query.clone())),
        Action::Map(Map::Shape { set, filter }) => {
            sections
                .push(("Set", set.iter().map(|(column, value)| format!("{column} = {value}\n")).collect()));
            sections.push(("Filter", filter.clone().unwrap_or_default()));
        }
        Action::Map(Map::Route(_)) | Action::Load(_) => {}
    }
    if let Some(script) = step.action.script() {
        sections.push(("Lua", script.program.text.clone()));
    }
    sections.push(("Generated SQL", generated_sql));
    sections.retain(|(_, text)| !text.is_empty());
    html! {
        @if sections.is_empty() { (placeholder("The step has no SQL and no script.")) }
        @for (title, text) in sections { h2 { (title) } pre tabindex="0" { (text) } }
    }
}

/// Shows the first rows that the step would give now, or those that a load's target has.
pub(crate) async fn data_tab(visitor: &Visitor, job: &str, step: &Step, params: Params) -> Result<Markup> {
    let request = v1::PreviewStepRequest {
        job: Some(stored_job::by_name(job)),
        params,
        step: step.name.clone(),
        rows: PREVIEW_ROWS,
        table: visitor.field("table").into(),
        trace: false,
    };
    let v1::PreviewStepResponse { sample, notes } = visitor.client().preview(request).await?;
    let sample = sample.unwrap_or_default();
    let is_load = step.action.kind() == StepKind::Load;
    Ok(html! {
        @if step.has_tables { form.row {
            (visitor.hidden_fields("table"))
            label { "Table" input name="table" value=(visitor.field("table")); }
            button { "Show" }
        } }
        p.quiet {
            @if is_load { "The target's present rows" } @else { "The rows that the step would give now" }
            ", up to " (PREVIEW_ROWS) "." @if sample.cut { " Long values are cut." }
        }
        @for note in &notes { p.quiet { (prose(note)) } }
        (sample_table(&sample))
        @if sample.rows.is_empty() { (placeholder("There are no rows.")) }
    })
}

/// Makes the table of previewed rows, with each column's type below its name.
fn sample_table(sample: &v1::Sample) -> Markup {
    html! {
        .scroll role="region" aria-label="Rows" tabindex="0" { table.data {
            thead { tr {
                @for column in &sample.columns { th { (column.name) br; span.quiet { (column.r#type) } } }
            } }
            tbody { @for row in &sample.rows { tr {
                @for cell in &row.cells {
                    td { @if let Some(text) = &cell.text { (text) } @else { em.quiet { "NULL" } } }
                }
            } } }
        } }
    }
}
