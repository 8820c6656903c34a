//! What a load would do to one file, for `rowferry plan`.

use rowferry_connector::sink::{ColumnSource, LoadInput, PlannedColumn, PlannedTable};
use rowferry_core::Result;
use rowferry_formats::FileTarget;

use crate::columns::FileColumns;
use crate::merge::{needs_merge, plan_merge};

/// Describes the file's columns after the load, and where each gets its values. A load that must merge the input with
/// the file's old rows, as by key, is planned in a temporary database.
pub(crate) async fn plan_file(target: &FileTarget, input: &LoadInput) -> Result<PlannedTable> {
    let columns = if needs_merge(target, input)? {
        plan_merge(target, input).await?
    } else {
        plan_columns(target, input)?
    };
    Ok(PlannedTable { name: input.target_name().into(), creates: !target.exists(), columns })
}

/// Describes the columns of a load that writes its rows as they come.
fn plan_columns(target: &FileTarget, input: &LoadInput) -> Result<Vec<PlannedColumn>> {
    let columns = FileColumns::link(target, &input.context.load, &input.schema)?;
    let mut planned = Vec::new();
    for (column, source) in columns.schema.fields().iter().zip(&columns.sources) {
        let target_type = FileTarget::target_type(column);
        let source = match source {
            Some(index) => {
                let field = input.schema.field(*index).clone();
                // `false`: the source is not known to declare the very same type, so every risk is listed.
                ColumnSource::Input { risks: target_type.risks(&field, false), field }
            }
            None => ColumnSource::Unlinked,
        };
        planned.push(PlannedColumn { name: target_type.name, type_name: target_type.type_name, source });
    }
    // Setting up the conversion finds the columns whose types cannot be converted at all.
    columns.fit(input.take_rows(), input.context.rejects.handler())?;
    Ok(planned)
}
