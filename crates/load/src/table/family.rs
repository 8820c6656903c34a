//! The order in which one load writes its tables: children are emptied first, and parents filled first.

use rowferry_connectors::TargetColumn;
use rowferry_job::{LoadType, TableName};
use rowferry_types::{Code, Fault, Result, fault};

use super::{Cleared, Target};
use crate::session::{Postponed, Session};
use crate::{Input, Receipt};

pub(super) async fn write(
    session: &mut Session<'_>,
    names: &[TableName],
    inputs: Vec<Input>,
    columns: Vec<Vec<TargetColumn>>,
) -> Result<Vec<Receipt>> {
    // Most tables of a journal's batch are idle.
    let is_idle: Vec<bool> = inputs
        .iter()
        .map(|Input { terms, .. }| {
            terms.load.of_changes && terms.rows() == 0 && !terms.minds_rows() && !session.rehearses()
        })
        .collect();
    let (mut parents, mut referenced) = (vec![Vec::new(); names.len()], Vec::new());
    for index in (0..names.len())
        .filter(|index| !is_idle[*index] && (names.len() > 1 || inputs[*index].terms.load.of_changes))
    {
        let found = session.database.parents(&names[index]).await?;
        let places = found.iter().filter_map(|parent| names.iter().position(|name| name == parent));
        parents[index].extend(places.filter(|parent| *parent != index));
        referenced.extend(found);
    }
    let (mut order, circle) = parents_first(&parents);
    let explain = |input: &Input, index: usize, mut fault: Fault| {
        if fault.code == Code::BadValue
            && circle.contains(&index)
            && fault.message.to_lowercase().contains("foreign key")
        {
            let cause = fault.without_fix();
            fault = fault!(
                BadValue,
                "{cause}; foreign keys lead in a circle here, so make one of them DEFERRABLE, or drop it"
            );
        }
        input.blame(fault)
    };
    let mut cleared = vec![Cleared::default(); names.len()];
    for index in order.iter().rev().copied().filter(|index| inputs[*index].terms.minds_rows()) {
        let input = &inputs[index];
        let clear = async {
            Target::new(session, &names[index], &input.terms, columns[index].clone(), &input.schema)
                .await?
                .clear(names)
                .await
        };
        cleared[index] = clear.await.map_err(|fault| explain(input, index, fault))?;
    }
    if inputs.iter().any(|input| input.terms.load.load_type == LoadType::Delete) {
        order.reverse();
    }
    let mut receipts = vec![Receipt::default(); names.len()];
    let mut waiting: Vec<_> = inputs.into_iter().zip(columns).map(Some).collect();
    for (index, (input, columns)) in order
        .into_iter()
        .filter(|index| !is_idle[*index])
        .filter_map(|index| Some((index, waiting[index].take()?)))
    {
        let rows = input.take_rows();
        let write = async {
            let mut target =
                Target::new(session, &names[index], &input.terms, columns, &rows.schema.clone()).await?;
            target.is_parent = referenced.contains(&names[index]);
            target.is_one_of_many = names.len() > 1;
            let receipt = target.write(rows, cleared[index]).await?;
            if names.len() > 1 {
                session.drop_temporaries().await?;
            }
            Ok(receipt)
        };
        receipts[index] = write.await.map_err(|fault| explain(&input, index, fault))?;
    }
    while let Some(Postponed { table, delete, rows }) = session.postponed.pop() {
        let deleted = session
            .run(&delete)
            .await
            .map_err(|fault| fault.within(format_args!("deleting from {table}")))?;
        for (_, receipt) in names.iter().zip(&mut receipts).filter(|(name, _)| **name == table) {
            *receipt += Receipt { deleted, unmatched: rows.saturating_sub(deleted), ..Receipt::default() };
        }
    }
    Ok(receipts)
}

/// Each table after its parents as far as that can be, and the tables for which it cannot.
fn parents_first(parents: &[Vec<usize>]) -> (Vec<usize>, Vec<usize>) {
    let (mut order, mut circle, mut is_seen) = (Vec::new(), Vec::new(), vec![false; parents.len()]);
    for start in 0..parents.len() {
        let mut path = Vec::from_iter((!std::mem::replace(&mut is_seen[start], true)).then_some(start));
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
}
