//! Divides a step that works row by row, which is a map with `set` and `where` or a `route`, by the shapes of its input.
//!
//! A *share* is the rows of one table from those sites that have the same columns for it. Shares are worked on apart,
//! and stay apart in the output, so that a load can still tell a column that a site lacks from one that is NULL.

use rowferry_core::Result;
use rowferry_proto::v1::Purpose;

use super::context::{Attempt, TableWork};
use super::input_table::InputTable;
use super::preview;
use super::shapes::{self, Share, Site, Sorting};

/// The rows that become one part of the step's output.
pub(super) struct ShareWork {
    pub work: TableWork,
    pub input: InputTable,
    /// Whether sites with other columns have their rows of this table in another part of the output.
    pub has_other_shares: bool,
}

/// Lists the shares of all tables, in the order of their turns.
pub(super) async fn divide(attempt: &Attempt, sites: Vec<Site>) -> Result<Vec<ShareWork>> {
    let tables = shapes::sort_by_shape(sites, &Sorting::BY_NAME).await?;
    let mut outputs = Vec::new();
    for mut shares in preview::choose_tables(attempt, tables, |shares| shares.first()?.input.name.as_deref())?
    {
        // A plan or a preview shows each table once.
        if attempt.purpose() != Purpose::Run {
            shares = vec![Share { turn: 0, input: shapes::unite(&shares)? }];
        }
        let has_other_shares = shares.len() > 1;
        let mut rows_before = 0;
        for Share { turn, input } in shares {
            let mut work = attempt.whole.for_table(input.name.as_deref());
            if has_other_shares {
                work = work.for_share(rows_before);
            }
            rows_before += input.table.rows;
            outputs.push((turn, ShareWork { work, input, has_other_shares }));
        }
    }
    outputs.sort_by_key(|(turn, _)| *turn);
    Ok(outputs.into_iter().map(|(_, output)| output).collect())
}
