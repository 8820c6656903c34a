//! Writes all the tables of one load in the order of their foreign keys: children are emptied first, and parents are
//! filled first. A table is given by its index in the load's inputs.
//!
//! A journal is a transfer that reads changes from a database's log (CDC). The load `apply` writes its changes, and
//! treats tables that foreign keys connect as one group.
//!
//! Where the columns of sites differ, a table's input has a *shape group* for each shape. These are written in *turns*,
//! each of which has all tables of its sites.

use std::collections::BTreeMap;

use rowferry_connector::sink::{LoadInput, Receipt};
use rowferry_core::{Code, Fault, Result};
use rowferry_job::{LoadType, TableName};

use super::apply::group::Member;
use super::emptying::{Cleared, clear_target};
use super::target::{LinkedTable, Target};
use super::write::{finish_table, write_input};
use super::{apply, create, latest_of_groups, sites, widening};
use crate::TargetColumn;
use crate::constraints::ForeignKey;
use crate::session::Session;

/// The tables of one turn, each with its input, and the foreign keys between them.
struct TableSet<'a> {
    /// The index of each table among those of the whole load.
    indexes: Vec<usize>,
    names: Vec<TableName>,
    inputs: Vec<&'a LoadInput>,
    columns: Vec<&'a [TargetColumn]>,
    /// Whether each table has nothing to do, as most tables in a journal's batch have.
    is_idle: Vec<bool>,
    foreign_keys: Vec<ForeignKey>,
    /// For each table, the other tables that it refers to.
    parents: Vec<Vec<usize>>,
    /// The tables whose foreign keys form a cycle.
    circle: Vec<usize>,
    /// This has parents before their children.
    order: Vec<usize>,
}

/// Writes each input to its table, and returns a receipt for each.
pub(super) async fn write_tables(
    session: &mut Session<'_>,
    names: &[TableName],
    inputs: &[LoadInput],
    columns: &[Vec<TargetColumn>],
) -> Result<Vec<Receipt>> {
    let mut turns = BTreeMap::<usize, Vec<(usize, &LoadInput)>>::new();
    if inputs.iter().any(latest_of_groups::applies_to) {
        // A row may refer to a parent for which another site's row has won, so each table is finished before the next.
        turns.insert(0, inputs.iter().enumerate().collect());
    } else {
        for (index, input) in inputs.iter().enumerate() {
            for shape_group in input.groups() {
                turns.entry(shape_group.turn).or_default().push((index, shape_group));
            }
        }
    }
    let mut sets = Vec::new();
    for shape_groups in turns.into_values() {
        sets.extend(TableSet::new(session, names, columns, shape_groups).await?);
    }

    let mut receipts = vec![Receipt::default(); names.len()];
    for together in sets.chunks(sites::turns_cleared_together(&inputs[0].context.load, sets.len())) {
        let mut cleared = Vec::new();
        for tables in together {
            cleared.push(tables.clear_all(session).await?);
        }
        for (tables, cleared) in together.iter().zip(cleared) {
            let written = match tables.write_all(session, cleared).await {
                Ok(written) => written,
                Err(fault) => return Err(tables.with_advice(session, fault).await),
            };
            for (index, receipt) in tables.indexes.iter().zip(written) {
                receipts[*index] += receipt;
            }
            if sets.len() > 1 {
                session.drop_temporaries().await?;
            }
        }
    }
    Ok(receipts)
}

impl<'a> TableSet<'a> {
    /// Describes one turn, or returns `None` if it has nothing to do. Each of `shape_groups` comes with the index of its
    /// table in `names` and `columns`.
    async fn new(
        session: &mut Session<'_>,
        names: &[TableName],
        columns: &'a [Vec<TargetColumn>],
        shape_groups: Vec<(usize, &'a LoadInput)>,
    ) -> Result<Option<Self>> {
        let (indexes, inputs): (Vec<usize>, Vec<&LoadInput>) = shape_groups.into_iter().unzip();
        let is_idle = |LoadInput { context, .. }: &LoadInput| {
            context.load.of_changes
                && context.rows() == 0
                && !context.concerns_existing_rows()
                && !session.is_planning()
        };
        let is_idle: Vec<bool> = inputs.iter().copied().map(is_idle).collect();
        if !is_idle.contains(&false) {
            return Ok(None);
        }
        let names: Vec<TableName> = indexes.iter().map(|index| names[*index].clone()).collect();
        let columns = indexes.iter().map(|index| columns[*index].as_slice()).collect();
        let mut foreign_keys = Vec::new();
        if names.len() > 1 || inputs[0].context.load.load_type == LoadType::Apply {
            foreign_keys = session.database.foreign_keys(&names).await?;
        }
        let parents = find_parents(&names, &foreign_keys);
        let (order, circle) = parents_first(&parents);
        Ok(Some(Self { indexes, names, inputs, columns, is_idle, foreign_keys, parents, circle, order }))
    }

    /// Deletes the earlier rows that the inputs replace, children first.
    async fn clear_all(&self, session: &mut Session<'_>) -> Result<Vec<Cleared>> {
        let mut cleared = vec![Cleared::default(); self.names.len()];
        for &index in self.order.iter().rev() {
            let input = self.inputs[index];
            if input.context.concerns_existing_rows() && !latest_of_groups::applies_to(input) {
                cleared[index] = match self.clear(session, index).await {
                    Ok(cleared) => cleared,
                    Err(fault) => {
                        return Err(self.with_advice(session, self.blame_table(index, fault)).await);
                    }
                };
            }
        }
        Ok(cleared)
    }

    /// Writes the tables, whose earlier rows have been `cleared`.
    async fn write_all(&self, session: &mut Session<'_>, cleared: Vec<Cleared>) -> Result<Vec<Receipt>> {
        let load_type = self.inputs[0].context.load.load_type;
        let mut receipts = vec![Receipt::default(); self.names.len()];
        let mut order = self.order.clone();
        if load_type == LoadType::Delete {
            order.reverse();
        }
        let groups = match load_type {
            LoadType::Apply => connected_groups(&order, &self.parents),
            _ => order.iter().map(|index| vec![*index]).collect(),
        };
        for group in groups.iter().filter(|group| group.iter().any(|index| !self.is_idle[*index])) {
            if load_type == LoadType::Apply {
                self.apply(session, group, &cleared, &mut receipts).await?;
            } else {
                let index = group[0];
                let written = self.write_one(session, index, cleared[index].clone()).await;
                receipts[index] = written.map_err(|fault| self.blame_table(index, fault))?;
            }
            if self.names.len() > 1 {
                session.drop_temporaries().await?;
            }
        }
        Ok(receipts)
    }

    /// Adds advice to the fault of a bad row: how to widen the column, and whether a reset must cover all tables.
    async fn with_advice(&self, session: &mut Session<'_>, fault: Fault) -> Fault {
        let blamed = self.inputs.iter().position(|input| input.is_blamed_for(&fault));
        let Some(index) = blamed.filter(|_| !session.is_planning()) else { return fault };
        let fault =
            widening::advise(session, &self.names[index], self.inputs[index], self.columns[index], fault)
                .await;
        // A reset of this table alone would drop its rows from the batches that still wait to be loaded, and so break
        // foreign keys with their other rows. `None` advises resetting the whole step.
        let is_connected =
            !self.parents[index].is_empty() || self.parents.iter().any(|parents| parents.contains(&index));
        if is_connected { fault.needing_reset(None) } else { fault }
    }

    /// Works out which column of `input` feeds each column of the table at `index`.
    async fn link_table(
        &self,
        session: &mut Session<'_>,
        index: usize,
        input: &LoadInput,
    ) -> Result<LinkedTable> {
        let name = &self.names[index];
        let columns = self.columns[index].to_vec();
        let mut table = if self.is_idle[index] {
            Target::only_linked(session, name, &input.context, columns, &input.schema).await?.table
        } else {
            Target::new(session, name, &input.context, columns, &input.schema).await?.table
        };
        table.is_one_of_many = self.names.len() > 1;
        // An inheriting table that is loaded too gets its own rows, which its ancestor's statements must not reach.
        if table.may_drop_rows && table.is_one_of_many {
            let heirs = session.database.inheriting_tables(name).await?;
            if !heirs.is_empty() && heirs.iter().all(|heir| self.names.contains(heir)) {
                table.sql_name = session.dialect.without_inheriting_tables(&table.sql_name);
            }
        }
        Ok(table)
    }

    /// Deletes those of the table's earlier rows that its input replaces.
    async fn clear(&self, session: &mut Session<'_>, index: usize) -> Result<Cleared> {
        let table = self.link_table(session, index, self.inputs[index]).await?;
        let mut target = Target::with_table(session, &self.names[index], &self.inputs[index].context, table);
        clear_target(&mut target, &self.names).await
    }

    async fn write_one(&self, session: &mut Session<'_>, index: usize, cleared: Cleared) -> Result<Receipt> {
        let input = self.inputs[index];
        if latest_of_groups::applies_to(input) {
            let mut groups = Vec::new();
            for group in input.groups() {
                let table = self.link_table(session, index, group).await;
                groups.push((group, table.map_err(|fault| group.blame_sites(fault))?));
            }
            return latest_of_groups::load(session, &self.names[index], groups).await;
        }
        let table = self.link_table(session, index, input).await?;
        let mut target = Target::with_table(session, &self.names[index], &input.context, table);
        write_input(&mut target, input.take_rows(), cleared).await
    }

    /// Applies the changes of tables that foreign keys connect. `group` has parents before their children.
    async fn apply(
        &self,
        session: &mut Session<'_>,
        group: &[usize],
        cleared: &[Cleared],
        receipts: &mut [Receipt],
    ) -> Result<()> {
        let mut members = Vec::new();
        let mut rows = Vec::new();
        for &index in group {
            let input = self.inputs[index];
            let blame = |fault| input.blame(create::advise_dropping_target(fault, &input.context));
            let table = self.link_table(session, index, input).await.map_err(blame)?;
            members.push(
                Member::new(session, &self.names[index], input, table, &cleared[index]).map_err(blame)?,
            );
            rows.push(if self.is_idle[index] { None } else { Some(input.take_rows()) });
        }
        let written = apply::load_connected_tables(session, &mut members, rows, &self.foreign_keys).await?;
        for ((&index, member), receipt) in group.iter().zip(&members).zip(written) {
            if !self.is_idle[index] {
                let input = self.inputs[index];
                let finished =
                    finish_table(&mut member.target(session), receipt, &cleared[index], &input.schema).await;
                receipts[index] = finished.map_err(|fault| input.blame(fault))?;
            }
        }
        Ok(())
    }

    /// Says in the fault which table it concerns, and whether a circle of foreign keys may have caused it.
    fn blame_table(&self, index: usize, mut fault: Fault) -> Fault {
        if fault.code == Code::BadValue && self.circle.contains(&index) {
            // The order of the tables may be to blame, so no advice about the row applies.
            fault.bad_row = None;
            fault.reset = None;
            fault = fault.with_hint(
                "correct the data, or since foreign keys lead in a circle here, make one of them DEFERRABLE or \
                 drop it",
            );
        }
        self.inputs[index].blame(fault)
    }
}

/// Lists for each table the other tables of the load that it refers to.
fn find_parents(names: &[TableName], foreign_keys: &[ForeignKey]) -> Vec<Vec<usize>> {
    let index_of = |table: &TableName| names.iter().position(|name| name == table);
    let mut parents = vec![Vec::new(); names.len()];
    for key in foreign_keys {
        if let Some(child) = index_of(&key.child)
            && let Some(parent) = index_of(&key.parent)
            && child != parent
        {
            parents[child].push(parent);
        }
    }
    parents
}

/// Splits `order` into groups such that no foreign key leads from one to another. Each keeps the order.
fn connected_groups(order: &[usize], parents: &[Vec<usize>]) -> Vec<Vec<usize>> {
    let mut group_of: Vec<usize> = (0..parents.len()).collect();
    for (child, own_parents) in parents.iter().enumerate() {
        for parent in own_parents {
            let joining = group_of[child];
            let joined = group_of[*parent];
            for group in &mut group_of {
                if *group == joining {
                    *group = joined;
                }
            }
        }
    }
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for &table in order {
        match groups.iter_mut().find(|group| group_of[group[0]] == group_of[table]) {
            Some(group) => group.push(table),
            None => groups.push(vec![table]),
        }
    }
    groups
}

/// Returns an order with each table after its parents, as far as there is one, and the tables in circles.
fn parents_first(parents: &[Vec<usize>]) -> (Vec<usize>, Vec<usize>) {
    let mut order = Vec::new();
    let mut circle = Vec::new();
    let mut is_seen = vec![false; parents.len()];
    for start in 0..parents.len() {
        if is_seen[start] {
            continue;
        }
        is_seen[start] = true;
        // This walks depth first from child to parent. A parent that is on the path already closes a circle.
        let mut path = vec![start];
        while let Some(&table) = path.last() {
            match parents[table].iter().find(|parent| !is_seen[**parent]) {
                Some(&parent) => {
                    is_seen[parent] = true;
                    path.push(parent);
                }
                None => {
                    circle.extend(path.iter().skip_while(|above| !parents[table].contains(above)));
                    order.extend(path.pop());
                }
            }
        }
    }
    (order, circle)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parents_come_first_and_a_circle_is_named() {
        assert_eq!(parents_first(&[vec![2, 1], vec![2], vec![], vec![0]]), (vec![2, 1, 0, 3], vec![]));
        assert_eq!(parents_first(&[vec![1], vec![2], vec![1, 3], vec![]]), (vec![3, 2, 1, 0], vec![1, 2]));
    }

    #[test]
    fn tables_join_one_group_through_a_common_child() {
        let parents = [vec![], vec![], vec![], vec![0, 2]];
        assert_eq!(connected_groups(&[2, 1, 0, 3], &parents), [vec![2, 0, 3], vec![1]]);
    }
}
