//! Sorts the rows of many sites by their *shape*, which is a table's columns and key.
//!
//! A *piece* is what one site has of a table, and the pieces of one shape make a *group*. A load, or a map with `set`
//! and `where`, works on each group by itself. So what becomes of a site's rows does not depend on the other sites that
//! come with it. Sites whose tables all have the same shapes take one *turn*, in which a load writes their tables
//! together. Consecutive batches of one transfer are sorted in the same way, and keep their order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::Array;
use arrow::datatypes::{Field, Schema};
use futures::{StreamExt, TryStreamExt, stream};
use indexmap::IndexMap;
use rowferry_connector::sink::name_agents;
use rowferry_core::{Code, Fault, Result, SiteBlame};
use rowferry_data::{BATCH_ROWS, SqlType, Tags, union};
use rowferry_mapping::Table;

use super::gather;
use super::input_table::InputTable;

/// The tables of one site, or of one batch.
pub(super) type Site = Vec<InputTable>;

/// The rows of one table that have one shape.
#[derive(Clone)]
pub(super) struct ShapeGroup {
    pub turn: usize,
    pub input: InputTable,
}

/// What decides which pieces belong together.
pub(super) struct Sorting<'a> {
    /// Takes the name that a site has for a table. The tables for which it gives the same are one.
    pub identify: &'a (dyn Fn(Option<&str>) -> Result<Option<String>> + Sync),
    /// Whether pieces with different names stay in different groups, as for a script that can see the name.
    pub keeps_names: bool,
    pub likeness: Likeness,
}

/// What the columns of two pieces must have in common for them to have one shape.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Likeness {
    /// They are the same in every respect.
    Exact,
    /// An expression cannot tell them apart. Their order, their NOT NULL and the length of their text may differ.
    Values,
    /// They have the same names, so that uniting them turns no missing column into NULL.
    Names,
}

impl Sorting<'_> {
    /// Takes only the tables of one name for one table.
    pub(super) const BY_NAME: Sorting<'static> =
        Sorting { identify: &|name| Ok(name.map(Into::into)), keeps_names: true, likeness: Likeness::Values };
}

/// The pieces of the sites that take one turn, by the index of their table.
#[derive(Default)]
struct Turn {
    /// How many of the sites have any rows.
    sites: usize,
    tables: BTreeMap<usize, Vec<InputTable>>,
}

/// Returns the groups of each table, in the order of their turns.
pub(super) async fn sort_by_shape(sites: Vec<Site>, sorting: &Sorting<'_>) -> Result<Vec<Vec<ShapeGroup>>> {
    let of_fleet = sites.iter().flatten().any(|piece| piece.provenance.of_fleet);
    let mut by_site = vec![Vec::new(); sites.len()];
    let tables = list_tables(sites, sorting)?;
    let mut groups = vec![Vec::new(); tables.len()];
    for (table, (owners, mut pieces)) in tables.into_iter().enumerate() {
        fill_in_types(&mut pieces).await?;
        for (site, piece) in owners.into_iter().zip(pieces) {
            by_site[site].push((table, piece));
        }
    }

    let mut turns: Vec<Turn> = Vec::new();
    for pieces in by_site {
        let suits = |turn: &Turn| {
            pieces.iter().all(|(table, piece)| {
                let other = turn.tables.get(table).and_then(|others| others.first());
                other.is_none_or(|other| is_alike(piece, other, sorting))
            })
        };
        // A batch can join only the one before it.
        let earliest = if of_fleet { 0 } else { turns.len().saturating_sub(1) };
        let index = (earliest..turns.len()).find(|index| suits(&turns[*index])).unwrap_or(turns.len());
        if index == turns.len() {
            turns.push(Turn::default());
        }
        turns[index].sites += usize::from(pieces.iter().any(|(_, piece)| piece.table.rows > 0));
        for (table, piece) in pieces {
            turns[index].tables.entry(table).or_default().push(piece);
        }
    }
    // Where no type holds the values of all sites, the first turn's is taken. That should be the usual one.
    if of_fleet {
        turns.sort_by_key(|turn| Reverse(turn.sites));
    }
    for (turn, Turn { tables, .. }) in turns.into_iter().enumerate() {
        for (table, pieces) in tables {
            groups[table].push(ShapeGroup { turn, input: gather::unite(pieces)? });
        }
    }
    Ok(groups)
}

/// Makes one table of all its groups.
pub(super) fn unite(groups: &[ShapeGroup]) -> Result<InputTable> {
    gather::unite(groups.iter().map(|group| group.input.clone()).collect())
}

/// Blames a fault on the sites of a group, if their columns have caused it, as when an expression names one that they
/// lack. The message names them if the table `has_other_groups`.
pub(super) fn blame_shape(mut fault: Fault, sites: &[String], has_other_groups: bool) -> Fault {
    let is_of_shape = matches!(fault.code, Code::SchemaMismatch | Code::BadSql | Code::NotFound);
    if sites.is_empty() || fault.sites.is_some() || !is_of_shape {
        return fault;
    }
    if has_other_groups {
        fault = fault.within(name_agents(sites));
    }
    fault.blaming_sites(SiteBlame::Agents(sites.to_vec()))
}

/// Lists the pieces of each table, after the index of the site that each is from.
fn list_tables(sites: Vec<Site>, sorting: &Sorting<'_>) -> Result<Vec<(Vec<usize>, Vec<InputTable>)>> {
    let mut tables = IndexMap::<_, (Vec<usize>, Vec<InputTable>)>::new();
    // This counts each agent's tables of one identity. Two of them stay two, so that a load can refuse them.
    let mut taken = HashMap::<(Option<String>, String), usize>::new();
    for (site, pieces) in sites.into_iter().enumerate() {
        for piece in pieces {
            let mut identity = piece.name.clone();
            let mut number = 0;
            if piece.provenance.of_fleet {
                identity = (sorting.identify)(piece.name.as_deref())?;
                for agent in piece.provenance.agents.keys() {
                    let count = taken.entry((identity.clone(), agent.clone())).or_default();
                    *count += 1;
                    number = number.max(*count);
                }
            }
            let (owners, table) = tables.entry((identity, number)).or_default();
            owners.push(site);
            table.push(piece);
        }
    }
    Ok(tables.into_values().collect())
}

fn is_alike(one: &InputTable, other: &InputTable, sorting: &Sorting<'_>) -> bool {
    have_like_columns(&one.table.schema, &other.table.schema, sorting.likeness)
        && one.table.key == other.table.key
        && (!sorting.keeps_names || one.name == other.name)
}

fn have_like_columns(one: &Schema, other: &Schema, likeness: Likeness) -> bool {
    if one.fields() == other.fields() {
        return true;
    }
    if likeness == Likeness::Exact || one.fields().len() != other.fields().len() {
        return false;
    }
    one.fields().iter().all(|field| match other.field_with_name(field.name()) {
        Ok(namesake) => likeness == Likeness::Names || have_like_values(field, namesake),
        Err(_) => false,
    })
}

fn have_like_values(one: &Field, other: &Field) -> bool {
    !union::needs_conversion(one, other)
        && one.sql_type() == other.sql_type()
        && one.layout() == other.layout()
        && one.facts() == other.facts()
        && one.lacks_before_image() == other.lacks_before_image()
}

/// Gives a piece without rows the columns of one that has some, so that it neither fails a step nor changes a type. What
/// it erases is in its provenance, and still counts. A file shows nothing of a type where it has no values, so its
/// column without values gets the type that another piece has for it.
async fn fill_in_types(pieces: &mut [InputTable]) -> Result<()> {
    if pieces.len() < 2 {
        return Ok(());
    }
    let mut typed = HashMap::<String, Field>::new();
    for piece in pieces.iter().filter(|piece| piece.table.rows > 0) {
        for field in piece.table.schema.fields().iter().filter(|field| !is_text(field)) {
            typed.entry(field.name().clone()).or_insert_with(|| field.as_ref().clone().with_nullable(true));
        }
    }
    for piece in pieces.iter_mut().filter(|piece| piece.table.rows > 0 && is_from_file(piece)) {
        let mut fields = piece.table.schema.fields().to_vec();
        for (index, field) in fields.iter_mut().enumerate() {
            if let Some(other) = typed.get(field.name())
                && is_text(field)
                && !has_values(&piece.table, index).await?
            {
                *field = Arc::new(other.clone());
            }
        }
        if piece.table.schema.fields()[..] != fields[..] {
            let schema = Arc::new(Schema::new(fields));
            piece.table.scan = gather::scan_as(piece, &schema);
            piece.table.schema = schema;
            piece.is_converted = true;
        }
    }

    let model = pieces.iter().find(|piece| piece.table.rows > 0).unwrap_or(&pieces[0]).table.clone();
    // If no piece has rows, the columns that databases declare are all that a plan or a new target can go by.
    let follows_model = |piece: &InputTable| piece.table.rows == 0 && (model.rows > 0 || is_from_file(piece));
    for piece in pieces.iter_mut().filter(|piece| follows_model(piece)) {
        if piece.table.schema != model.schema || piece.table.key != model.key {
            piece.table.schema = Arc::clone(&model.schema);
            piece.table.key.clone_from(&model.key);
            piece.table.scan = Arc::new(|_, _| Ok(stream::empty().boxed()));
            // The site is not to blame for columns that are not its own.
            piece.sites.clear();
        }
    }
    Ok(())
}

fn is_text(field: &Field) -> bool {
    field.sql_type() == Some(SqlType::Text)
}

fn is_from_file(piece: &InputTable) -> bool {
    !piece.table.schema.fields().iter().any(|field| field.is_declared())
}

/// Reads a column up to its first value.
async fn has_values(table: &Table, column: usize) -> Result<bool> {
    let mut batches = (table.scan)(vec![column], BATCH_ROWS)?;
    while let Some(batch) = batches.try_next().await? {
        if batch.column(0).logical_null_count() < batch.num_rows() {
            return Ok(true);
        }
    }
    Ok(false)
}
