//! Completes the columns that rowferry's first release wrote into work tables and files.
//!
//! A column's *facts* say what its declared type means, such as that it is padded with spaces. The first release named
//! only the column's engine and type, so the facts have to come from that engine's connector.

use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use rowferry_core::Result;
use rowferry_data::{ColumnFacts, Tags};

/// Knows the types of all engines in this build. A connector is handed this much of the registry, and no more.
pub trait OldColumns: Send + Sync {
    /// Returns the facts that the column lacks, or `None` if it needs none.
    fn missing_facts(&self, field: &Field) -> Result<Option<ColumnFacts>>;

    /// Adds the facts to each column that lacks them. If none does, it returns the schema that it was given.
    fn with_column_facts(&self, schema: SchemaRef) -> Result<SchemaRef> {
        let mut completed_fields = None;
        for (index, field) in schema.fields().iter().enumerate() {
            if let Some(facts) = self.missing_facts(field)? {
                let fields = completed_fields.get_or_insert_with(|| schema.fields().to_vec());
                fields[index] = Arc::new(field.as_ref().clone().with_facts(facts));
            }
        }
        match completed_fields {
            Some(fields) => Ok(Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()))),
            None => Ok(schema),
        }
    }
}
