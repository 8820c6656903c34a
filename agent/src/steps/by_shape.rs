//! Divides a step that works row by row, which is a map with `set` and `where` or a `route`, by the shapes of its input.
//!
//! A *group* is the rows of one table from those sites that have the same columns for it. Groups are worked on apart,
//! and stay apart in the output, so that a load can still tell a column that a site lacks from one that is NULL.

use rowferry_core::Result;
use rowferry_proto::v1::Purpose;

use super::context::{Attempt, TableWork};
use super::input_table::InputTable;
use super::preview;
use super::shapes::{self, ShapeGroup, Site, Sorting};

/// The rows that become one part of the step's output.
pub(super) struct GroupWork {
    pub work: TableWork,
    pub input: InputTable,
    /// Whether sites with other columns have their rows of this table in another part of the output.
    pub has_other_groups: bool,
}

/// Lists the groups of all tables, in the order of their turns.
pub(super) async fn divide(attempt: &Attempt, sites: Vec<Site>) -> Result<Vec<GroupWork>> {
    let tables = shapes::sort_by_shape(sites, &Sorting::BY_NAME).await?;
    let mut outputs = Vec::new();
    for mut groups in preview::choose_tables(attempt, tables, |groups| groups.first()?.input.name.as_deref())?
    {
        // A plan or a preview shows each table once.
        if attempt.purpose() != Purpose::Run {
            groups = vec![ShapeGroup { turn: 0, input: shapes::unite(&groups)? }];
        }
        let has_other_groups = groups.len() > 1;
        let mut rows_before = 0;
        for ShapeGroup { turn, input } in groups {
            let mut work = attempt.whole.for_table(input.name.as_deref());
            if has_other_groups {
                work = work.for_group(rows_before);
            }
            rows_before += input.table.rows;
            outputs.push((turn, GroupWork { work, input, has_other_groups }));
        }
    }
    outputs.sort_by_key(|(turn, _)| *turn);
    Ok(outputs.into_iter().map(|(_, output)| output).collect())
}
