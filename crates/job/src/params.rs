//! Fills in `${param.NAME}` with the values that a run is started with. In SQL a parameter always becomes a string
//! literal, so that no value can change what the statement does.
//!
//! `${agent.NAME}` passes the same checks, but stays in the text until the step's agent is known.

use std::collections::{BTreeMap, BTreeSet};

use rowferry_core::{Result, check_name, fault, suggest};
use serde_saphyr::Spanned;
use sqlparser::dialect::{Dialect, GenericDialect, PostgreSqlDialect, SQLiteDialect};
use sqlparser::tokenizer::{Token, Tokenizer};

use crate::agent_values;
use crate::syntax::{Columns, Shorthand, StepEntry};
use crate::yaml::{JobError, at};

pub type Params = BTreeMap<String, String>;

const OPENING: &str = "${param.";
/// Stands in for each parameter while a tokenizer finds out what surrounds it.
const MARK: &str = "rowferry_param_mark";

/// Fills in the parameters of one job, and notes which of them it uses.
pub(crate) struct Binder<'a> {
    /// Without values, a job is only being checked.
    values: Option<&'a Params>,
    used: BTreeSet<String>,
    /// The step at hand was written with this many `${agent.NAME}`.
    agent_placeholders: usize,
}

impl<'a> Binder<'a> {
    pub(crate) fn new(values: Option<&'a Params>) -> Self {
        Self { values, used: BTreeSet::new(), agent_placeholders: 0 }
    }

    /// Replaces the parameters in all keys of a step that take them. Returns whether the step uses `${agent.NAME}`.
    pub(crate) fn fill(&mut self, entry: &mut Spanned<StepEntry>) -> Result<bool, JobError> {
        self.agent_placeholders = 0;
        let step = &mut entry.value;
        // While a job is only checked, each parameter becomes a stand-in that is valid there. A file's needs an
        // extension.
        let mut names = vec![(&mut step.table, "x"), (&mut step.files, "x.csv"), (&mut step.file, "x.csv")];
        let mut sql = Vec::new();
        if let Some(Columns::Mapping(mapping)) = step.columns.as_mut().map(|columns| &mut columns.value) {
            sql.extend(mapping.values_mut());
        }
        sql.extend(step.set.iter_mut().flat_map(|set| set.value.values_mut()));
        sql.extend(step.filter.iter_mut().chain(&mut step.sql).chain(&mut step.query));
        for keys in step.overrides.iter_mut().flat_map(|overrides| overrides.value.values_mut()) {
            names.push((&mut keys.value.table, "x"));
            sql.extend(&mut keys.value.filter);
        }

        let mut filled: Vec<&str> = Vec::new();
        for (name, stand_in) in names {
            if let Some(name) = name {
                name.value = at(name, self.fill_name(&name.value, stand_in))?;
                filled.push(&name.value);
            }
        }
        if let Some(tables) = &mut step.tables {
            let location = tables.referenced;
            let patterns = match &mut tables.value {
                Shorthand::Short(pattern) => std::slice::from_mut(pattern),
                Shorthand::Long(patterns) => patterns,
            };
            for pattern in patterns {
                *pattern =
                    self.fill_name(pattern, "x").map_err(|fault| JobError::from_fault(location, &fault))?;
                filled.push(pattern);
            }
        }
        for text in sql {
            text.value = at(text, self.fill_sql(&text.value))?;
            filled.push(&text.value);
        }

        let openings: usize = filled.iter().map(|text| text.matches(agent_values::OPENING).count()).sum();
        if self.agent_placeholders > 0 && openings != self.agent_placeholders {
            let cause = "a parameter's value holds `${agent.`, which this step would fill in";
            return Err(JobError::new(entry.referenced, cause).with_hint("pass another value"));
        }
        Ok(self.agent_placeholders > 0)
    }

    /// Fills in the name of a table or a file.
    fn fill_name(&mut self, name: &str, stand_in: &str) -> Result<String> {
        let (pieces, values) = self.split(name, stand_in)?;
        Ok(interleave(&pieces, values))
    }

    /// Returns the names of the parameters that have been met so far.
    pub(crate) fn names(&self) -> Vec<String> {
        self.used.iter().cloned().collect()
    }

    /// Refuses a value that the job has no use for, since its name is probably a typo.
    pub(crate) fn finish(self) -> Result<()> {
        match self.values.into_iter().flat_map(Params::keys).find(|name| !self.used.contains(*name)) {
            Some(name) => {
                Err(fault!(BadUsage, "the job has no parameter `{name}`")
                    .with_hint(suggest(name, &self.used)))
            }
            None => Ok(()),
        }
    }

    /// Returns the pieces of text around the placeholders, and the value for each gap. The value of `${agent.NAME}` is
    /// that placeholder itself.
    fn split<'t>(&mut self, text: &'t str, stand_in: &str) -> Result<(Vec<&'t str>, Vec<String>)> {
        let first_opening = |text: &str| {
            let openings = [OPENING, agent_values::OPENING].into_iter();
            openings.filter_map(|opening| Some((text.find(opening)?, opening))).min()
        };
        let mut pieces = Vec::new();
        let mut values = Vec::new();
        let mut unread = text;
        while let Some((start, opening)) = first_opening(unread) {
            let (name, rest) = unread[start + opening.len()..]
                .split_once('}')
                .ok_or_else(|| fault!(BadJob, "a `{opening}` has no closing `}}`").with_hint("add it"))?;
            if opening == OPENING {
                values.push(self.value_of(name, stand_in)?);
            } else {
                check_name("label", name)?;
                self.agent_placeholders += 1;
                values.push(format!("{opening}{name}}}"));
            }
            pieces.push(&unread[..start]);
            unread = rest;
        }
        pieces.push(unread);
        Ok((pieces, values))
    }

    /// Returns a parameter's value, or `stand_in` if the job is only being checked.
    fn value_of(&mut self, name: &str, stand_in: &str) -> Result<String> {
        check_name("parameter", name)?;
        self.used.insert(name.to_owned());
        let Some(given) = self.values else { return Ok(stand_in.into()) };
        given.get(name).cloned().ok_or_else(|| {
            fault!(BadUsage, "the parameter `{name}` has no value")
                .with_hint(format!("pass --param {name}=VALUE"))
        })
    }

    /// Fills in SQL. A parameter becomes a string literal, or part of the literal that encloses it. If any dialect
    /// would read it as something else, such as part of a name or a comment, no quoting is safe, and the job is
    /// refused.
    fn fill_sql(&mut self, sql: &str) -> Result<String> {
        // `0` stands in for each value while the job is only checked.
        let (pieces, values) = self.split(sql, "0")?;
        if values.is_empty() {
            return Ok(sql.to_owned());
        }
        let dialects: [&dyn Dialect; 3] = [&GenericDialect, &PostgreSqlDialect {}, &SQLiteDialect {}];
        let [quoted, others @ ..] = dialects.map(|dialect| marks_in_strings(dialect, &pieces.join(MARK)));
        if quoted.len() != values.len() || others.iter().any(|other| *other != quoted) || sql.contains(MARK) {
            return Err(fault!(BadJob, "in SQL a parameter is a value")
                .with_hint("put it by itself or inside '...', not in a name or a comment"));
        }
        if values.iter().any(|value| value.contains('\0')) {
            return Err(fault!(BadUsage, "a parameter holds a NUL character").with_hint("remove it"));
        }
        // To MySQL, `#` starts a comment, which a line break would end.
        if sql.contains('#') && values.iter().any(|value| value.contains(['\n', '\r'])) {
            return Err(fault!(BadUsage, "a parameter holds a line break, and its SQL a `#`")
                .with_hint("remove one of the two"));
        }
        let literal = |(value, is_quoted): (String, bool)| match value.replace('\'', "''") {
            escaped if is_quoted => escaped,
            escaped => format!(" '{escaped}' "),
        };
        Ok(interleave(&pieces, values.into_iter().zip(quoted).map(literal).collect()))
    }
}

/// Says for each [`MARK`] whether it is inside a plain string, or stands by itself. A mark anywhere else gets no
/// entry.
fn marks_in_strings(dialect: &dyn Dialect, sql: &str) -> Vec<bool> {
    let marks = |token: Token| match token {
        Token::Word(word) if word.quote_style.is_none() && word.value == MARK => vec![false],
        Token::SingleQuotedString(text) => vec![true; text.matches(MARK).count()],
        _ => Vec::new(),
    };
    Tokenizer::new(dialect, sql).tokenize().unwrap_or_default().into_iter().flat_map(marks).collect()
}

/// Puts the values into the gaps between the pieces.
fn interleave(pieces: &[&str], values: Vec<String>) -> String {
    pieces
        .iter()
        .zip(values.into_iter().chain([String::new()]))
        .map(|(piece, value)| format!("{piece}{value}"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_a_value_or_the_job_is_refused() {
        let values = Params::from([("p".into(), "x' or '${param.p}".into())]);
        let bind = |sql| Binder::new(Some(&values)).fill_sql(sql);
        assert_eq!(
            bind("a=${param.p} or b like '${param.p}%'").unwrap(),
            "a= 'x'' or ''${param.p}'  or b like 'x'' or ''${param.p}%'"
        );
        for sql in [
            "\"${param.p}\"",
            "[${param.p}]",
            "`${param.p}`",
            "E'${param.p}'",
            "$$ ${param.p} $$",
            "1 -- ${param.p}",
            "/* ${param.p} */",
            "t_${param.p}",
            "${param.q}",
        ] {
            assert!(bind(sql).is_err(), "{sql}");
        }
    }
}
