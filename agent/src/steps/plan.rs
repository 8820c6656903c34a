//! Describes a step for `rowferry plan`: its columns, where each comes from, and the options that are in force.
//! This is the part that only the agent knows. The coordinator adds what the job says.

use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};
use rowferry_connector::sink::{ColumnSource, LoadPlan, PlannedColumn};
use rowferry_core::{Result, fault};
use rowferry_data::Tags;
use rowferry_job::{Action, Format, Load, Map, Options, Origin, sql};
use rowferry_proto::v1;

use super::context::Attempt;
use crate::output::StepOutput;

/// A conversion that can fail on some values of a column.
pub(super) struct ConversionRisk {
    pub column: String,
    pub description: String,
}

/// Refuses plans that would not fit into one report to the coordinator.
pub(super) fn check_size(output: StepOutput) -> Result<StepOutput> {
    if output.plans.iter().map(prost::Message::encoded_len).sum::<usize>() > 3 << 20 {
        return Err(fault!(LimitExceeded, "the step's plan is larger than 3 MiB")
            .with_hint("plan it with narrower `tables`"));
    }
    Ok(output)
}

/// Tags each column that has no origin yet as coming from `step`, so that later steps can say where it is from.
pub(super) fn with_origins(schema: &Schema, step: &str) -> SchemaRef {
    Arc::new(Schema::new(schema.fields().iter().map(|field| with_origin(field, step)).collect::<Vec<_>>()))
}

fn with_origin(field: &Field, step: &str) -> Field {
    field.clone().with_origin(field.origin().or(Some((step, field.name()))))
}

pub(super) fn describe_column(field: &Field) -> v1::PlannedColumn {
    let (from_step, from_column) = field.origin().unwrap_or_default();
    v1::PlannedColumn {
        name: field.name().clone(),
        r#type: field.type_name(),
        filling: v1::Filling::Input.into(),
        from_step: from_step.into(),
        from_column: from_column.into(),
        ..Default::default()
    }
}

/// The expression to show for a column. One that only names another column is left out, since the origin says that.
fn shown_expression(expression: Option<&String>) -> String {
    expression.filter(|text| sql::column_name(text).is_none()).cloned().unwrap_or_default()
}

/// Describes one table that a transfer or a map produces.
pub(super) fn describe_rows(
    attempt: &Attempt,
    table: Option<&str>,
    schema: &Schema,
    risks: &[ConversionRisk],
) -> Result<v1::StepPlan> {
    let describe = |field: &FieldRef| {
        let mut column = describe_column(field);
        if let Action::Map(Map::Shape { set, .. }) = &*attempt.action {
            column.expression = shown_expression(set.get(field.name()));
        }
        let column_risks = risks.iter().filter(|risk| risk.column == *field.name());
        column.risks = column_risks.map(|risk| risk.description.clone()).collect();
        column
    };
    let mut options = Vec::new();
    if let Action::Transfer(transfer) = &*attempt.action {
        let connection = attempt.connections.get(&transfer.connection)?;
        if let Origin::Files(path) = &transfer.origin
            && let Ok(format) = Format::choose(transfer.format, path)
        {
            // `true` asks for the options of reading a file.
            options = describe_options(format, &transfer.options, &connection.settings.options, true);
        }
        if transfer.is_diff() {
            options.push(planned_option("mode", "diff", "step"));
        }
        if !transfer.key.is_empty() {
            options.push(planned_option("key", &transfer.key.join(", "), "step"));
        }
        if !transfer.rename.is_empty() {
            options.push(planned_option("rename", &transfer.rename.to_string(), "step"));
        }
        // Overrides and `${agent...}` can give each agent of a pattern another condition.
        if let Some(filter) = transfer.filter.as_ref().filter(|_| attempt.assignment.is_member) {
            options.push(planned_option("where", filter, "step"));
        }
        if connection.settings.row_security {
            // The option is shown with the value `true`, as set by the connection.
            options.push(planned_option("row_security", "true", "connection"));
        }
    }
    Ok(v1::StepPlan {
        table: table.map(Into::into).or_else(|| attempt.action.table()).unwrap_or_default(),
        columns: schema.fields().iter().map(describe).collect(),
        options,
        ..Default::default()
    })
}

/// Describes each table of a load. The statements belong to the whole load, and are listed with its last table.
pub(super) fn describe_load(attempt: &Attempt, load: &Load, plan: LoadPlan) -> Result<Vec<v1::StepPlan>> {
    let describe = |planned: PlannedColumn| {
        let without_input =
            |filling: v1::Filling| v1::PlannedColumn { filling: filling.into(), ..Default::default() };
        let column = match planned.source {
            ColumnSource::Input { field, risks } => {
                let expression = shown_expression(load.columns.get(field.name()).and_then(Option::as_ref));
                let field = with_origin(&field, &attempt.assignment.step);
                v1::PlannedColumn { risks, expression, ..describe_column(&field) }
            }
            ColumnSource::Load => without_input(v1::Filling::Load),
            ColumnSource::Database => without_input(v1::Filling::Database),
            ColumnSource::Unlinked => without_input(v1::Filling::Unlinked),
        };
        v1::PlannedColumn { name: planned.name, r#type: planned.type_name, ..column }
    };
    let mut options = Vec::new();
    if let Ok(format) = load.format() {
        let connection = attempt.connections.get(&load.connection)?;
        // `false` asks for the options of writing a file.
        options = describe_options(format, &load.options, &connection.settings.options, false);
    }
    let mut plans = Vec::new();
    for table in plan.tables {
        plans.push(v1::StepPlan {
            table: table.name,
            creates_target: table.creates,
            columns: table.columns.into_iter().map(describe).collect(),
            options: options.clone(),
            ..Default::default()
        });
    }
    if let Some(last) = plans.last_mut() {
        last.statements = plan.statements;
    }
    Ok(plans)
}

/// Lists each option of a file format with its value, and whether the step, the connection or a default has set it.
fn describe_options(
    format: Format,
    of_step: &Options,
    of_connection: &Options,
    is_reading: bool,
) -> Vec<v1::PlannedOption> {
    let describe = |(name, default): (&str, &str)| {
        if let Some(value) = of_step.text(name) {
            return planned_option(name, value, "step");
        }
        // A connection's options serve files of all formats, so one that does not suit this format is passed over.
        match of_connection.text(name) {
            Some(value) if format.check_option(name, value).is_ok() => {
                planned_option(name, value, "connection")
            }
            _ => planned_option(name, default, "default"),
        }
    };
    format.defaults(is_reading).into_iter().map(describe).collect()
}

fn planned_option(name: &str, value: &str, origin: &str) -> v1::PlannedOption {
    v1::PlannedOption { name: name.into(), value: value.into(), origin: origin.into() }
}
