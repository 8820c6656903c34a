//! The columns of a file's next version, and the conversion of an input's rows for them.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array};
use arrow::datatypes::{Field, Schema, SchemaRef};
use futures::{StreamExt, TryStreamExt, stream};
use rowferry_connector::sink::LoadInput;
use rowferry_core::{Code, Fault, OrFault, Result, fault};
use rowferry_data::{RejectHandler, Rows, SqlType, Tags, mixed};
use rowferry_formats::FileTarget;
use rowferry_job::{Drift, Load, LoadType};
use rowferry_sql_load::for_files::{Links, fit, keeps_values, link, new_columns, unfed};

/// The file's present columns, if the load keeps any of its rows. A `replace` whose input comes from many agents
/// (`of_fleet`) keeps some, since it replaces only the rows of the agents that took part.
pub(crate) fn kept_schema<'a>(target: &'a FileTarget, load: &Load) -> Option<&'a SchemaRef> {
    let starts_anew = load.transient || load.load_type == LoadType::Replace && !load.of_fleet;
    if starts_anew { None } else { target.schema() }
}

pub(crate) fn column_names(schema: &Schema) -> Vec<&str> {
    schema.fields().iter().map(|field| field.name().as_str()).collect()
}

/// Returns the `kept` columns, with the wider number types that `drift: evolve` gives them for this input. The parts of
/// a folder share their columns, so those stay as they are.
pub(crate) fn widened_schema(target: &FileTarget, kept: &SchemaRef, input: &LoadInput) -> Result<SchemaRef> {
    let load = &input.context.load;
    if load.drift != Drift::Evolve || load.load_type == LoadType::Delete || target.is_folder() {
        return Ok(Arc::clone(kept));
    }
    let mut fields = kept.fields().to_vec();
    for group in input.groups().iter().filter(|group| group.context.rows() > 0) {
        for (field, source) in fields.iter_mut().zip(link(load, &group.schema, &column_names(kept))?.sources)
        {
            let wanted = source.and_then(|index| mixed::plain_field(group.schema.field(index)).sql_type());
            if let Some(wider) = wanted.and_then(|wanted| wider_field(field, wanted)) {
                *field = Arc::new(target.stored_field(&wider)?);
            }
        }
    }
    Ok(Arc::new(Schema::new_with_metadata(fields, kept.metadata().clone())))
}

/// Returns a number column that also holds values of the type `wanted`, if it needs and has such a type.
fn wider_field(field: &Field, wanted: SqlType) -> Option<Field> {
    let own = field.sql_type()?;
    let wider = own.widened_for(wanted).filter(|wider| *wider != own)?;
    // A file would store a number without a scale as text, and Avro writes the default of a decimal as bytes.
    let changes_default = matches!(wider, SqlType::Decimal(..)) && field.default_text().is_some();
    if wider == SqlType::Numeric || changes_default || !field.data_type().is_numeric() {
        return None;
    }
    Some(Field::new(field.name(), wider.data_type(), field.is_nullable()).with_default(field.default_text()))
}

/// The columns of the file's next version, linked to those of the input.
pub(crate) struct FileColumns {
    pub schema: SchemaRef,
    /// For each column, the index of the input column that feeds it.
    pub sources: Vec<Option<usize>>,
}

impl FileColumns {
    /// Matches the input's columns to those that the file keeps, or else to those of a new file, and adds columns where
    /// the load permits that. It fails if a required column has neither a source nor a default.
    pub(crate) fn link(target: &FileTarget, load: &Load, input: &Schema) -> Result<Self> {
        let stored = |field: &Field| target.stored_field(&mixed::plain_field(field));
        let mut fields: Vec<Field> = match kept_schema(target, load) {
            Some(schema) => schema.fields().iter().map(|field| field.as_ref().clone()).collect(),
            None => new_columns(load, input)?.iter().map(stored).collect::<Result<_>>()?,
        };
        let names: Vec<&str> = fields.iter().map(|field| field.name().as_str()).collect();
        let Links { mut sources, to_add } = link(load, input, &names)?;
        for index in to_add {
            fields.push(stored(input.field(index))?);
            sources.push(Some(index));
        }
        Self::new(Arc::new(Schema::new(fields)), sources)
    }

    /// Fails if a required column has neither a source nor a default.
    fn new(schema: SchemaRef, sources: Vec<Option<usize>>) -> Result<Self> {
        for (field, source) in schema.fields().iter().zip(&sources) {
            if source.is_none() && !field.is_nullable() && field.default_text().is_none() {
                return Err(unfed(field.name()));
            }
        }
        Ok(Self { schema, sources })
    }

    /// Converts the groups of an input for these columns, each as if it were loaded alone.
    pub(crate) fn fit_groups(self, groups: &[LoadInput]) -> Rows {
        let schema = Arc::clone(&self.schema);
        let batches = stream::iter(groups.to_vec()).map(move |group| {
            let rows = self.fit_group(&group).map_err(|fault| group.blame_sites(fault))?;
            Ok::<_, Fault>(rows.batches.map_err(move |fault| group.blame_sites(fault)))
        });
        Rows { schema, key: Vec::new(), batches: batches.try_flatten().boxed() }
    }

    fn fit_group(&self, group: &LoadInput) -> Result<Rows> {
        let Links { sources, to_add } =
            link(&group.context.load, &group.schema, &column_names(&self.schema))?;
        if let Some(index) = to_add.first() {
            let name = group.schema.field(*index).name();
            return Err(fault!(SchemaMismatch, "other sites write `{name}` in several cases")
                .with_hint("give it one name with `rename`"));
        }
        Self::new(Arc::clone(&self.schema), sources)?.fit(group.take_rows(), group.context.rejects.handler())
    }

    /// The index of each column's input column, if every column has one and [`Self::fit`] changes none of its values.
    pub(crate) fn unchanged_sources(&self, input: &Schema) -> Option<Vec<usize>> {
        let mut unchanged = Vec::new();
        for (field, source) in self.schema.fields().iter().zip(&self.sources) {
            let source = (*source)?;
            if !keeps_values(&FileTarget::target_type(field), input.field(source)) {
                return None;
            }
            unchanged.push(source);
        }
        Some(unchanged)
    }

    /// Converts the input's rows for these columns. A column that nothing feeds gets its default, or else NULL.
    pub(crate) fn fit(self, input: Rows, reject_handler: RejectHandler) -> Result<Rows> {
        let mut target_types = Vec::new();
        let mut defaults = Vec::new();
        for (field, source) in self.schema.fields().iter().zip(&self.sources) {
            defaults.push(match (source, field.default_text()) {
                (None, Some(text)) => Some(FileTarget::constant(text, field)?),
                _ => None,
            });
            // Such a column holds NULL until its default is filled in below.
            let is_nullable = field.is_nullable() || source.is_none();
            target_types.push(FileTarget::target_type(&field.as_ref().clone().with_nullable(is_nullable)));
        }
        let rows = fit(input, target_types, self.sources, reject_handler)?;
        Ok(rows.map_batches(self.schema, move |batch, _| {
            let mut columns = Vec::new();
            for (column, default) in batch.columns().iter().zip(&defaults) {
                columns.push(match default {
                    Some(value) => repeat(value, batch.num_rows())?,
                    None => Arc::clone(column),
                });
            }
            Ok(columns)
        }))
    }
}

fn repeat(value: &ArrayRef, times: usize) -> Result<ArrayRef> {
    arrow::compute::take(value, &UInt32Array::from(vec![0; times]), None)
        .or_fault(Code::Internal, "repeat a default")
}
