//! The key of a load: the columns by which an input row is matched with the target's, and the SQL that compares them.
//! In that SQL, `t` is the target and `s` is the staged input.
//!
//! The stage is the temporary table that holds the load's input. A target column is linked if an input column feeds it.
//! A journal is a transfer that reads changes from a database's log (CDC).

use arrow::datatypes::Schema;
use rowferry_core::terms::{KEY, in_job_or_copy};
use rowferry_core::{Fault, Result, fault, quote, quote_list};
use rowferry_data::{Folding, Tags};
use rowferry_job::Load;

use super::sites::{blame_senders, check_round_may_match};
use super::sql::columns_equal;
use super::target::{Link, Target};
use crate::dialect::{ExactForm, keeps_values_apart};
use crate::linking;

/// A load's key, and how it relates to the source's primary key.
#[derive(Clone)]
pub(super) struct Key {
    /// The names of the key's columns in the target.
    pub columns: Vec<String>,
    /// The columns whose collation treats keys as equal that the source tells apart, each with an expression that
    /// compares them exactly.
    exact_forms: Vec<(String, ExactForm)>,
    /// The columns in which a row may arrive with another case, or the like, and still be the same row. An update must
    /// then copy them too.
    pub folded_columns: Vec<String>,
    /// The key includes the source's whole primary key, with its values as distinct as they were. So no two
    /// committed rows of the source share it.
    pub holds_source_key: bool,
    /// No two sites can have the same key, since it has their agents' names, or since there is only one site.
    pub keeps_sites_apart: bool,
    /// Two rows of a journal's source can have the same key, at least within a transaction.
    pub may_be_shared: bool,
    /// The key is the target's primary key and lacks a part of the source's, and nothing in the job shows that this is
    /// intended.
    pub is_too_narrow: bool,
    /// For a key that is too narrow, the target columns that hold the rest of the source's.
    pub rest: Vec<String>,
    /// The key is too narrow, it is a part of the source's, and the target has no column for another part.
    pub lacks_rest: bool,
    /// The source's primary key, in the input's names.
    source_key: Vec<String>,
}

impl Key {
    /// Chooses the load's key, and works out how it relates to `input_key`, the source's primary key.
    pub(super) fn new(target: &Target<'_, '_>, input: &Schema, input_key: &[String]) -> Result<Self> {
        let load = target.load;
        let dialect = target.session.dialect;
        let columns = choose_columns(target, input, input_key)?;
        let links: Vec<&Link> =
            target.table.links.iter().filter(|(column, _)| columns.contains(&column.name)).collect();

        let keeps_sites_apart =
            !load.of_fleet || links.iter().any(|(_, source)| input.field(*source).holds_agent_names());
        check_round_may_match(target.context, keeps_sites_apart)?;

        let mut exact_forms = Vec::new();
        let mut folded_columns = Vec::new();
        for (column, source) in &links {
            // A log shows a key as it is stored, and even a change of its case as a change of the key.
            let folding =
                if load.of_changes { Folding::default() } else { input.field(*source).facts().folding };
            if let Some(form) = dialect.exact_form(column, folding) {
                exact_forms.push((column.name.clone(), form));
            }
            if folding != Folding::default() && dialect.exact_form(column, Folding::default()).is_some() {
                folded_columns.push(column.name.clone());
            }
        }

        // This finds the target column that gets a part of the source's key.
        let column_for = |part: &String| {
            let fed_by = |name: &String| {
                target.table.links.iter().find(|(_, source)| input.field(*source).name() == name)
            };
            let link = linking::new_name(load, part).and_then(fed_by).or_else(|| fed_by(part));
            link.map(|(column, _)| column.name.clone())
        };
        let is_in_key = |part: &&String| column_for(part).is_some_and(|column| columns.contains(&column));
        let left_out: Vec<&String> = input_key.iter().filter(|part| !is_in_key(part)).collect();
        // Changes come in many batches, so a clash that this overlooked would not show as a repeat within one.
        let may_clash = |(column, source): &&Link| {
            let field = input.field(*source);
            let stays_apart =
                dialect.target_type(column, field).is_ok_and(|to| keeps_values_apart(&to, field));
            !field.holds_agent_names() && (field.facts().key_may_repeat || !stays_apart)
        };
        let is_intact = !load.of_changes || !links.iter().any(may_clash);
        let holds_source_key = !input_key.is_empty() && left_out.is_empty() && is_intact;
        let overlooked: Vec<&String> =
            left_out.iter().copied().filter(|part| !is_left_out_on_purpose(load, part)).collect();
        let rest: Vec<String> = overlooked.iter().copied().filter_map(column_for).collect();
        let is_part_of_source_key = input_key.len() - left_out.len() >= columns.len();

        // If a source defers its primary key, its log must show whole rows.
        let may_be_deferred =
            links.iter().any(|(_, source)| input.field(*source).facts().key_may_be_deferred)
                && !input.fields().iter().any(|field| field.lacks_before_image());
        Ok(Self {
            exact_forms,
            folded_columns,
            holds_source_key,
            keeps_sites_apart,
            may_be_shared: load.of_changes && (!holds_source_key || may_be_deferred),
            is_too_narrow: !overlooked.is_empty(),
            lacks_rest: is_part_of_source_key && rest.len() < overlooked.len(),
            rest,
            source_key: input_key.to_vec(),
            columns,
        })
    }

    pub(super) fn contains(&self, column: &String) -> bool {
        self.columns.contains(column)
    }

    /// Says whether keys can be compared by the target's own equality alone.
    pub(super) fn is_plain(&self) -> bool {
        self.exact_forms.is_empty() && self.folded_columns.is_empty()
    }

    /// Returns the condition that the rows of two tables, given by their aliases, have the same key.
    pub(super) fn same(&self, left: &str, right: &str) -> String {
        let mut condition = columns_equal((left, &self.columns), (right, &self.columns));
        for (column, exact_form) in &self.exact_forms {
            let exact = |alias: &str| exact_form.wrap(&format!("{alias}.{}", quote(column)));
            condition += &format!(" AND {} = {}", exact(left), exact(right));
        }
        condition
    }

    /// Returns the condition that `t` has the key that `s` holds in `others`, one column for each of the key's.
    pub(super) fn same_as(&self, others: &[String]) -> String {
        let mut condition = columns_equal(("t", &self.columns), ("s", others));
        for (column, other) in self.columns.iter().zip(others) {
            for (_, exact_form) in self.exact_forms.iter().filter(|(name, _)| name == column) {
                let own = exact_form.wrap(&format!("t.{}", quote(column)));
                condition += &format!(" AND {own} = {}", exact_form.wrap(&format!("s.{}", quote(other))));
            }
        }
        condition
    }

    /// Returns what follows GROUP BY or PARTITION BY to group rows by key, with `prefix` before each column.
    pub(super) fn groups(&self, prefix: &str) -> String {
        let mut groups = quote_list(prefix, &self.columns);
        for (column, exact_form) in &self.exact_forms {
            groups += &format!(", {}", exact_form.wrap(&format!("{prefix}{}", quote(column))));
        }
        groups
    }

    /// Returns the condition that an outer join by key has found no row `t`.
    pub(super) fn unmatched(&self) -> String {
        format!("t.{} IS NULL", quote(self.columns.first().map_or("", String::as_str)))
    }

    /// The fault for rows of the source that this key cannot tell apart. `cause` says which.
    pub(super) fn not_unique_fault(&self, cause: &str) -> Fault {
        if self.is_too_narrow {
            return fault!(
                BadValue,
                "{cause}, since the source's primary key is ({})",
                self.source_key.join(", ")
            )
            .with_hint(in_job_or_copy(
                "give the target that primary key, or drop the target table and run `rowferry reset`",
                "give the target that primary key, or drop the target table",
            ));
        }
        fault!(BadValue, "{cause}").with_hint(format!(
            "choose a {KEY} that is unique at the source, and give the target that primary key"
        ))
    }

    /// The fault for an input row that may or may not be the target's row with this key.
    pub(super) fn ambiguous_row_fault(&self, row: u64) -> Fault {
        let own = self.columns.join(", ");
        fault!(
            BadValue,
            "row {row} may be another row than the target's with the same ({own}), since the source's primary \
             key is ({})",
            self.source_key.join(", ")
        )
        .with_hint(
            in_job_or_copy(
                "give the target that primary key, or drop the target table and run `rowferry reset`, or name \
                 the columns that match rows in `key`",
                "give the target that primary key, or drop the target table, or name the columns that match \
                 rows in --key",
            ),
        )
    }
}

/// Says whether the job shows that it knows of a part of the source's key which the load's key lacks. It does if it
/// states its key, orders the rows of a key, or unlinks that part.
fn is_left_out_on_purpose(load: &Load, part: &String) -> bool {
    !load.key.is_empty()
        || load.latest_by.is_some()
        || load.scd.effective.as_ref() == Some(part)
        || load.columns.get(part) == Some(&None)
}

/// Returns the target's names for the stated key, or else the target's primary key, or else the input's.
fn choose_columns(target: &Target<'_, '_>, input: &Schema, input_key: &[String]) -> Result<Vec<String>> {
    let load = target.load;
    let links = &target.table.links;
    let primary =
        target.table.columns.iter().filter(|column| column.in_primary_key && !target.is_managed(column));
    let primary = primary.map(|column| column.name.clone()).collect();
    let key = [load.key.clone(), primary, linking::input_key(load, input_key)]
        .into_iter()
        .find(|key: &Vec<String>| !key.is_empty());
    let key = key.ok_or_else(|| {
        // One `key` seldom suits all of several tables.
        let fix = if target.table.is_one_of_many {
            in_job_or_copy(
                "give either of them one, or leave the table out with \"!NAME\" in `tables`, and run \
                 `rowferry reset`",
                "give either of them one, or leave the table out with '!NAME' in --tables",
            )
        } else {
            in_job_or_copy(
                "say which columns match rows with `key`",
                "say which columns match rows with --key",
            )
        };
        let fault = fault!(BadJob, "neither the target nor the source has a primary key").with_hint(fix);
        blame_senders(fault, target.context)
    })?;
    let resolve = |part: &String| {
        let named = |name: &String| {
            links.iter().find(|(column, source)| column.name == *name || input.field(*source).name() == name)
        };
        let exact = links.iter().find(|(column, _)| column.name == *part);
        let fed = exact.or_else(|| named(part)).or_else(|| named(linking::new_name(load, part)?));
        fed.map(|(column, _)| column.name.clone()).ok_or_else(|| {
            let fix = rowferry_core::suggest(part, links.iter().map(|(column, _)| column.name.as_str()));
            fault!(SchemaMismatch, "the key's column `{part}` gets no value from the input")
                .with_hint(format!("link it, or set {KEY} ({fix})"))
        })
    };
    key.iter().map(resolve).collect()
}
