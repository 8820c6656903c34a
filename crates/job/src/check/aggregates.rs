//! Finds SQL whose result for one row depends on the other rows, where it sees only a batch of new ones.
//!
//! A transfer with a cursor or a journal reads only what is new since its last run, which is a *batch*. After such a
//! transfer, `sum(total)` is the sum of one batch. A keyed load, which matches rows by key, would write that over the
//! sum of the earlier batches, and the run would succeed with a wrong number. A join of two batches loses the rows
//! whose partner came in an earlier one, whatever the load does with them.
//!
//! A *journal* is a transfer that reads changes from a database's log (CDC).

use std::ops::ControlFlow;

use serde_saphyr::Location;
use sqlparser::ast::{
    BinaryOperator, Distinct, Expr, Function, GroupByExpr, JoinOperator, ObjectName, PipeOperator, Query,
    Select, SetExpr, SetOperator, SetQuantifier, TableFactor, TableWithJoins, Visit, Visitor,
    visit_relations,
};

use self::Construct::{Lookup, Summary};
use crate::yaml::{Checked, JobError};
use crate::{Action, Map, Step, sql};

/// These are DataFusion's aggregate functions and their aliases, apart from those in [`AGGREGATE_FAMILIES`].
const AGGREGATE_FUNCTIONS: &[&str] = &[
    "any_value",
    "array_agg",
    "avg",
    "bit_and",
    "bit_or",
    "bit_xor",
    "bool_and",
    "bool_or",
    "corr",
    "count",
    "first_value",
    "grouping",
    "last_value",
    "max",
    "mean",
    "median",
    "min",
    "nth_value",
    "percentile_cont",
    "quantile_cont",
    "string_agg",
    "sum",
    "var",
];
/// Every function whose name starts like this is an aggregate.
const AGGREGATE_FAMILIES: &[&str] = &["approx_", "covar", "regr_", "stddev", "var_"];

/// A piece of SQL that combines rows, with the words that a message uses for it.
#[derive(Clone, Copy)]
enum Construct {
    /// The construct sums up the batch. An `insert` keeps such a result for each batch, which is right.
    Summary(&'static str),
    /// The construct looks for a row's partners, and misses those of earlier batches.
    Lookup(&'static str),
}

const JOIN_OF_BATCHES: Construct = Lookup("its join");

/// `Ok` says whether a relation is partial, which means that it holds only new rows. `Err` has the first lookup in
/// such rows, which ends the search.
type Verdict = Result<bool, Construct>;

/// Refuses a load whose rows were computed from a batch of new rows as if those were all the rows.
pub(super) fn check(steps: &[Step], locations: &[Location]) -> Checked<()> {
    // For each step, the step on the way to it that combines new rows without `per_batch`, with the SQL that does so.
    let mut culprits: Vec<Option<(usize, Construct)>> = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let inherited = step.inputs.iter().filter_map(|input| culprits[input.step]);
        // `per_batch: true` is how a job says that it means to compute over each batch by itself.
        let in_this_step = if step.per_batch { None } else { combining_construct(step, steps) };
        let culprit = gravest(inherited.chain(in_this_step.map(|construct| (index, construct))));
        culprits.push(culprit);

        let Action::Load(load) = &step.action else { continue };
        let (culprit_step, construct) = match culprit {
            Some((culprit_step, Lookup(words))) => (culprit_step, words),
            Some((culprit_step, Summary(words))) if load.load_type.is_keyed() => (culprit_step, words),
            _ => continue,
        };
        let fix = if culprit_step == index {
            "compute it in a map that says `per_batch: true`, if that is meant"
        } else {
            "compute it from the whole table in a later transfer, or set `per_batch: true` on the map if that is meant"
        };
        let cause = format!(
            "step `{}` gets only new rows, so {construct} sees one batch at a time, and load `{}` would take \
             that batch's result for the whole",
            steps[culprit_step].name, step.name
        );
        return Err(JobError::new(locations[culprit_step], cause).with_hint(fix));
    }
    Ok(())
}

/// Returns the first lookup, or else the first summary. A lookup is wrong for every load, and a summary only for
/// some.
fn gravest(culprits: impl Iterator<Item = (usize, Construct)>) -> Option<(usize, Construct)> {
    culprits.min_by_key(|(_, construct)| matches!(construct, Summary(_)))
}

/// Finds SQL in a step that combines rows, if the step gets only new ones.
fn combining_construct(step: &Step, steps: &[Step]) -> Option<Construct> {
    if step.cursors.is_empty() {
        return None;
    }
    match &step.action {
        Action::Transfer(_) | Action::Map(Map::Route(_)) => None,
        Action::Map(Map::Shape { set, .. }) => set.values().find_map(|text| construct_in_expression(text)),
        Action::Load(load) => load.columns.values().flatten().find_map(|text| construct_in_expression(text)),
        Action::Map(Map::Sql { query, .. }) => {
            let relation = |input: &crate::Input| (input.name.clone(), !steps[input.step].cursors.is_empty());
            let mut scope = Scope { relations: step.inputs.iter().map(relation).collect(), summary: None };
            scope.check_query(&*sql::select(query).ok()?).err().or(scope.summary)
        }
    }
}

/// Finds an aggregate or window function in a single expression.
fn construct_in_expression(text: &str) -> Option<Construct> {
    let mut scope = Scope { relations: Vec::new(), summary: None };
    let mut expressions = OwnExpressions::new(&mut scope, Vec::new());
    // An expression of `set` holds no subquery, which is the only thing that ends the visit early.
    let _ = sql::expression(text).ok()?.visit(&mut expressions);
    expressions.function
}

/// Walks a query, and knows which of the names in it stand for only new rows.
struct Scope {
    /// These are the names that may be read, each with whether it is partial. A later one hides an earlier one.
    relations: Vec<(String, bool)>,
    /// The first summary of new rows that the query has shown.
    summary: Option<Construct>,
}

impl Scope {
    fn has_only_new_rows(&self, name: &ObjectName) -> bool {
        let Some(first) = name.0.first().and_then(|part| part.as_ident()) else { return false };
        let relation = self.relations.iter().rev().find(|(known, _)| *known == first.value);
        relation.is_some_and(|(_, is_partial)| *is_partial)
    }

    /// Judges a whole query: its WITH, its body, its pipe operators and its LIMIT.
    fn check_query(&mut self, query: &Query) -> Verdict {
        let outer_names = self.relations.len();
        for definition in query.with.iter().flat_map(|with| &with.cte_tables) {
            let is_partial = self.check_query(&definition.query)?;
            self.relations.push((definition.alias.name.value.clone(), is_partial));
        }
        let mut is_partial = self.check_body(&query.body)?;
        for operator in &query.pipe_operators {
            is_partial |= self.mentions_new_rows(operator);
            if is_partial && !matches!(operator, PipeOperator::Where { .. } | PipeOperator::OrderBy { .. }) {
                return Err(Lookup("a pipe operator"));
            }
        }
        self.relations.truncate(outer_names);
        if is_partial && (query.limit_clause.is_some() || query.fetch.is_some()) {
            self.note_summary("its LIMIT");
        }
        Ok(is_partial)
    }

    /// Returns whether any table in a piece of SQL is partial. This is for syntax that has no check of its own.
    fn mentions_new_rows(&self, tree: &impl Visit) -> bool {
        let stop_at_new_rows = |name: &ObjectName| {
            if self.has_only_new_rows(name) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        visit_relations(tree, stop_at_new_rows).is_break()
    }

    /// Judges a SELECT, or several that UNION, INTERSECT or EXCEPT combine.
    fn check_body(&mut self, body: &SetExpr) -> Verdict {
        match body {
            SetExpr::Select(select) => self.check_select(select),
            SetExpr::Query(query) => self.check_query(query),
            SetExpr::SetOperation { left, op, set_quantifier, right } => {
                let left_is_partial = self.check_body(left)?;
                let right_is_partial = self.check_body(right)?;
                let is_partial = left_is_partial || right_is_partial;
                let keeps_every_row = *op == SetOperator::Union
                    && matches!(set_quantifier, SetQuantifier::All | SetQuantifier::AllByName);
                let misses_earlier_rows = match op {
                    SetOperator::Union => false,
                    SetOperator::Intersect => left_is_partial && right_is_partial,
                    SetOperator::Except | SetOperator::Minus => right_is_partial,
                };
                if misses_earlier_rows {
                    return Err(Lookup("its INTERSECT or EXCEPT"));
                }
                if is_partial && !keeps_every_row {
                    self.note_summary("its UNION, INTERSECT or EXCEPT");
                }
                Ok(is_partial)
            }
            other if self.mentions_new_rows(other) => Err(Lookup("its subquery")),
            _ => Ok(false),
        }
    }

    /// Judges one SELECT: its tables, its subqueries, and then whether it groups partial rows.
    fn check_select(&mut self, select: &Select) -> Verdict {
        let mut is_partial = false;
        for tables in &select.from {
            let next_is_partial = self.check_joins(tables)?;
            if is_partial && next_is_partial {
                return Err(JOIN_OF_BATCHES);
            }
            is_partial |= next_is_partial;
        }
        let conditions = select.selection.as_ref().map(conjuncts).unwrap_or_default();
        let mut expressions = OwnExpressions::new(self, conditions);
        if let ControlFlow::Break(construct) = select.visit(&mut expressions) {
            return Err(construct);
        }
        if is_partial && expressions.selects_by_new_rows {
            return Err(Lookup("its subquery"));
        }
        if !is_partial && !expressions.selects_by_new_rows {
            return Ok(false);
        }
        let groups = match &select.group_by {
            GroupByExpr::All(_) => true,
            GroupByExpr::Expressions(keys, _) => !keys.is_empty(),
        };
        let function = expressions.function;
        if groups || select.having.is_some() {
            self.note_summary("its GROUP BY");
        } else if matches!(select.distinct, Some(Distinct::Distinct | Distinct::On(_))) {
            self.note_summary("its DISTINCT");
        } else if select.top.is_some() {
            self.note_summary("its LIMIT");
        }
        self.summary = self.summary.or(function);
        // `true` says that this SELECT is partial too.
        Ok(true)
    }

    /// Remembers a summary of new rows, unless there has been one before.
    fn note_summary(&mut self, words: &'static str) {
        self.summary.get_or_insert(Summary(words));
    }

    /// Judges a table with its joins. An outer or anti join acts on the absence of a row, and a row of an earlier
    /// batch only seems absent.
    fn check_joins(&mut self, tables: &TableWithJoins) -> Verdict {
        let mut left_is_partial = self.check_table(&tables.relation)?;
        for join in &tables.joins {
            let right_is_partial = self.check_table(&join.relation)?;
            let misses_earlier_rows = match join.join_operator {
                JoinOperator::Left(_)
                | JoinOperator::LeftOuter(_)
                | JoinOperator::Anti(_)
                | JoinOperator::LeftAnti(_) => right_is_partial,
                JoinOperator::Right(_) | JoinOperator::RightOuter(_) | JoinOperator::RightAnti(_) => {
                    left_is_partial
                }
                JoinOperator::FullOuter(_) => left_is_partial || right_is_partial,
                _ => false,
            };
            if misses_earlier_rows {
                return Err(Lookup("its outer join"));
            }
            if left_is_partial && right_is_partial {
                return Err(JOIN_OF_BATCHES);
            }
            left_is_partial |= right_is_partial;
        }
        Ok(left_is_partial)
    }

    /// Judges one item of FROM: a subquery, a join in parentheses, or a table.
    fn check_table(&mut self, table: &TableFactor) -> Verdict {
        match table {
            TableFactor::Derived { subquery, .. } => self.check_query(subquery),
            TableFactor::NestedJoin { table_with_joins, .. } => self.check_joins(table_with_joins),
            other => Ok(self.mentions_new_rows(other)),
        }
    }
}

/// Splits a condition at its ANDs.
fn conjuncts(condition: &Expr) -> Vec<&Expr> {
    match condition {
        Expr::Nested(inner) => conjuncts(inner),
        Expr::BinaryOp { left, op: BinaryOperator::And, right } => {
            [conjuncts(left), conjuncts(right)].concat()
        }
        other => vec![other],
    }
}

/// Visits the expressions of one SELECT, and not those of the queries inside it.
struct OwnExpressions<'a> {
    scope: &'a mut Scope,
    /// The conditions of its WHERE, each of which every row must meet.
    conditions: Vec<&'a Expr>,
    /// How many queries deep the visit is.
    depth: usize,
    /// The first aggregate or window function.
    function: Option<Construct>,
    /// A condition like `id IN (SELECT id FROM new_rows)` makes the result a batch of new rows too.
    selects_by_new_rows: bool,
}

impl<'a> OwnExpressions<'a> {
    fn new(scope: &'a mut Scope, conditions: Vec<&'a Expr>) -> Self {
        Self { scope, conditions, depth: 0, function: None, selects_by_new_rows: false }
    }

    /// Judges a subquery. A partial one is allowed only if it `only_selects` rows, as `IN` or `EXISTS` in a WHERE
    /// does.
    fn check_subquery(&mut self, query: &Query, only_selects: bool) -> ControlFlow<Construct> {
        match self.scope.check_query(query) {
            Err(construct) => return ControlFlow::Break(construct),
            // `Ok(true)` means that the subquery is partial: its result depends on which rows are new in this batch.
            Ok(true) if only_selects => self.selects_by_new_rows = true,
            Ok(true) => return ControlFlow::Break(Lookup("its subquery")),
            Ok(false) => {}
        }
        ControlFlow::Continue(())
    }
}

impl Visitor for OwnExpressions<'_> {
    type Break = Construct;

    fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<Construct> {
        self.depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<Construct> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    /// Notes an aggregate or a window function, and judges a subquery.
    fn pre_visit_expr(&mut self, expression: &Expr) -> ControlFlow<Construct> {
        if self.depth > 0 {
            return ControlFlow::Continue(());
        }
        match expression {
            Expr::Function(function) => {
                self.function = self.function.or(combining_function(function));
                ControlFlow::Continue(())
            }
            Expr::InSubquery { subquery, negated, .. } | Expr::Exists { subquery, negated } => {
                let is_condition =
                    self.conditions.iter().any(|condition| std::ptr::eq(*condition, expression));
                self.check_subquery(subquery, is_condition && !negated)
            }
            Expr::Subquery(subquery) => self.check_subquery(subquery, false),
            _ => ControlFlow::Continue(()),
        }
    }
}

/// Describes a function, if it is an aggregate or has a window.
fn combining_function(function: &Function) -> Option<Construct> {
    if function.over.is_some() {
        return Some(Summary("its window function"));
    }
    let name = function.name.0.last()?.as_ident()?.value.to_lowercase();
    let is_aggregate = AGGREGATE_FUNCTIONS.contains(&name.as_str())
        || AGGREGATE_FAMILIES.iter().any(|start| name.starts_with(start));
    is_aggregate.then_some(Summary("its aggregate function"))
}
