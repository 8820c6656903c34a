//! Binds `like`, `similar to`, and the functions and operators that take a regular expression, so that they give
//! PostgreSQL's answers.
//!
//! Most become a kernel, a function that rowferry computes itself. Some of those have portable SQL, which does
//! the same on a cluster.
//!
//! To *bind* an operation is to check its operands' types by PostgreSQL's rules, and to build the expression that
//! computes it. In the signatures passed to `coerce_arguments`, each `t` is a parameter of type text.

use std::sync::{Arc, Mutex, PoisonError};

use arrow::datatypes::DataType;
use rowferry_core::{Result, fault};

use super::coercion::{coerce_argument, coerce_arguments};
use super::kernel::{Kernel, MAX_TEXT_BYTES, guarded_sql};
use super::kernel_values::{KernelRow, KernelValue};
use super::letter_case::change_case;
use super::regex::{Regex, RegexMatch, RegexResult};
use super::typed::{Typed, padding_refusal, type_mismatch};
use super::types::Kind;
use crate::error::bad_value;

pub(super) const FUNCTIONS: &[&str] =
    &["regexp_like", "regexp_replace", "regexp_match", "regexp_count", "regexp_instr"];

const SIMPLIFY: &str = "simplify it";

/// Binds `like`, or with `ignores_case` `ilike`. DataFusion does the matching, once the pattern has been
/// rewritten for it.
pub(super) fn bind_like(
    text: Typed,
    pattern: Typed,
    escape: Option<&Typed>,
    ignores_case: bool,
) -> Result<Typed> {
    // A `char(n)` has lost its padding, so only a pattern that matches with or without it is allowed.
    let ignores_padding =
        |pattern: &str| pattern.ends_with('%') && !pattern.contains([' ', '_', '\\']) && escape.is_none();
    if text.kind() == Kind::Char && !pattern.constant_text().is_some_and(ignores_padding) {
        return Err(padding_refusal("like"));
    }
    let escape = escape_character(escape)?;
    let kernel = Kernel::per_row(format!("like with the escape {escape:?}"), DataType::Utf8, move |row| {
        with_backslash_escapes(row.text(0), escape)
            .ok_or_else(|| bad_value("a pattern of `like` ends in its escape character", "double that"))
    });
    let kernel = if escape == Some('\\') {
        kernel.with_portable_sql(guarded_sql("$1", "NOT contains($1, chr(92))"))
    } else {
        kernel
    };
    let mut text = coerce_argument("like", text, "t")?;
    let mut pattern = kernel.call([coerce_argument("like", pattern, "t")?]);
    if ignores_case {
        text = change_case("lower", text);
        pattern = change_case("lower", pattern);
    }
    Ok(Typed::boolean(text.expr.like(pattern.expr)))
}

/// Reads the `escape` clause. Without one the character is a backslash, and `escape ''` means that there is none.
fn escape_character(escape: Option<&Typed>) -> Result<Option<char>> {
    match escape.map(Typed::constant_text) {
        None => Ok(Some('\\')),
        Some(Some(text)) if text.chars().count() <= 1 => Ok(text.chars().next()),
        _ => Err(fault!(BadSql, "`escape` takes one character, such as '!'")),
    }
}

/// Rewrites a pattern of `like` so that a backslash escapes just the wildcards and itself. It gives `None` if the
/// pattern ends in its escape character.
fn with_backslash_escapes(pattern: &str, escape: Option<char>) -> Option<String> {
    let mut rewritten = String::new();
    let mut rest = pattern.chars();
    while let Some(character) = rest.next() {
        let is_escaped = Some(character) == escape;
        let character = if is_escaped { rest.next()? } else { character };
        if character == '\\' || (is_escaped && matches!(character, '%' | '_')) {
            rewritten.push('\\');
        }
        rewritten.push(character);
    }
    Some(rewritten)
}

/// Binds `similar to`, by translating its pattern to a regular expression for the whole text.
pub(super) fn bind_similar_to(text: Typed, pattern: &Typed, escape: Option<&Typed>) -> Result<Typed> {
    let pattern = match pattern.constant_text() {
        Some(pattern) if escape.is_none() && !pattern.contains('\\') && !pattern.contains("[:") => pattern,
        _ => {
            return Err(fault!(BadSql, "`similar to` takes a literal pattern without escapes")
                .with_hint("write a regular expression with `~`"));
        }
    };
    let mut regex = String::from("^(?:");
    let mut is_in_class = false;
    for character in pattern.chars() {
        match character {
            '%' if !is_in_class => regex += ".*",
            '_' if !is_in_class => regex += ".",
            '.' | '^' | '$' if !is_in_class => regex.extend(['\\', character]),
            _ => regex.push(character),
        }
        is_in_class = character == '[' || (is_in_class && character != ']');
    }
    // `false` makes the match case-sensitive.
    bind_regex_operator(text, Typed::constant((regex + ")$").into()), false)
}

/// Binds `~`, or with `ignores_case` `~*`.
pub(super) fn bind_regex_operator(text: Typed, pattern: Typed, ignores_case: bool) -> Result<Typed> {
    if text.kind() == Kind::Char {
        return Err(padding_refusal("~"));
    }
    bind_function(
        "regexp_like",
        vec![text, pattern, Typed::constant(if ignores_case { "i" } else { "" }.into())],
    )
}

/// Keeps the last compiled pattern, since a row's pattern is nearly always that of the row before.
struct RegexCache {
    ignores_case: bool,
    last: Mutex<Option<(String, Arc<Regex>)>>,
}

impl RegexCache {
    /// Returns the compiled pattern, and compiles it only if it differs from the last one.
    fn regex(&self, pattern: &str) -> RegexResult<Arc<Regex>> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((last_pattern, regex)) = &*last
            && last_pattern == pattern
        {
            return Ok(Arc::clone(regex));
        }
        let regex = Arc::new(Regex::new(pattern, self.ignores_case)?);
        *last = Some((pattern.to_owned(), Arc::clone(&regex)));
        Ok(regex)
    }

    /// Makes a kernel whose first two arguments are a text and a pattern. `compute` gets that pattern compiled.
    fn kernel<T: KernelValue>(
        self,
        label: String,
        result: DataType,
        compute: impl Fn(&Regex, KernelRow<'_>) -> RegexResult<Option<T>> + Send + Sync + 'static,
    ) -> Kernel {
        Kernel::per_row_nullable(label, result, move |row| {
            self.regex(row.text(1))
                .and_then(|regex| compute(&regex, row))
                .map_err(|cause| bad_value(&unusable_regex(cause), SIMPLIFY))
        })
    }
}

fn unusable_regex(cause: &str) -> String {
    format!("a regular expression cannot be used: {cause}")
}

/// Removes the flags from the arguments of a function that has `required` arguments before them, and checks them.
/// A call without flags gives an empty text.
fn take_flags(name: &str, values: &mut Vec<Typed>, required: usize) -> Result<String> {
    let known_flags: &[&str] = match name {
        "regexp_replace" => &["", "i", "g", "gi", "ig"],
        "regexp_like" | "regexp_match" => &["", "i"],
        _ => return Ok(String::new()),
    };
    if values.len() != required + 1 {
        return Ok(String::new());
    }
    match values.remove(required).constant_text() {
        Some(flags) if known_flags.contains(&flags) => Ok(flags.to_owned()),
        _ => Err(fault!(
            BadSql,
            "the flags of `{name}` must be a literal with `i`, and in `regexp_replace` also `g`"
        )),
    }
}

/// Binds a call of one of the [`FUNCTIONS`], or of `substring` with a regular expression.
pub(super) fn bind_function(name: &str, mut values: Vec<Typed>) -> Result<Typed> {
    // The flags are not among these parameters.
    let parameters = if name == "regexp_replace" { "ttt" } else { "tt" };
    let flags = take_flags(name, &mut values, parameters.len())?;
    let mut values = coerce_arguments(name, values, parameters)?;
    let cache = RegexCache { ignores_case: flags.contains('i'), last: Mutex::default() };
    // A constant pattern is compiled now, so that a wrong one is refused before any row is read.
    let constant_regex = match values[1].constant_text().map(|pattern| cache.regex(pattern)) {
        Some(Ok(regex)) => Some(regex),
        Some(Err(cause)) => return Err(fault!(BadSql, "{}", unusable_regex(cause)).with_hint(SIMPLIFY)),
        None => None,
    };
    let label = if flags.is_empty() { name.to_owned() } else { format!("{name} with the flags {flags}") };
    let is_global = flags.contains('g');
    let kernel = match name {
        "regexp_like" => {
            let kernel =
                cache.kernel(label, DataType::Boolean, |regex, row| Ok(Some(regex.is_match(row.text(0)))));
            match constant_regex {
                // A cluster needs the pattern in Rust's syntax, which it gets as a third argument.
                Some(regex) => {
                    values.push(Typed::constant(regex.source.as_str().into()));
                    // The flag `s` is in the pattern already. Without flags, the cluster's optimiser would turn a
                    // simple pattern into LIKE, and take a backslash in it for an escape.
                    kernel.with_portable_sql("regexp_like($1, $3, 's')")
                }
                None => kernel,
            }
        }
        "regexp_replace" => cache.kernel(label, DataType::Utf8, move |regex, row| {
            replace_matches(regex, row.text(0), row.text(2), is_global).map(Some)
        }),
        "regexp_count" => cache.kernel(label, DataType::Int32, |regex, row| {
            // `true` finds all matches, and not only the first.
            Ok(i64::try_from(find_matches(regex, row.text(0), true)?.len()).ok())
        }),
        "regexp_instr" => cache.kernel(label, DataType::Int32, |regex, row| {
            let position = regex
                .find(row.text(0), 0)?
                .map_or(0, |matched| row.text(0)[..matched.range.start].chars().count() + 1);
            Ok(i64::try_from(position).ok())
        }),
        "regexp_match" => cache.kernel(label, DataType::new_list(DataType::Utf8, true), |regex, row| {
            let Some(matched) = regex.find(row.text(0), 0)? else { return Ok(None) };
            let group = |number| Ok(matched.group(row.text(0), number)?.map(str::to_owned));
            // A pattern without groups gives the whole match, which is group 0.
            (regex.group_count().min(1)..=regex.group_count())
                .map(group)
                .collect::<RegexResult<Vec<_>>>()
                .map(Some)
        }),
        "substring" => cache.kernel(label, DataType::Utf8, |regex, row| {
            let Some(matched) = regex.find(row.text(0), 0)? else { return Ok(None) };
            Ok(matched.group(row.text(0), regex.group_count().min(1))?.map(str::to_owned))
        }),
        _ => return Err(type_mismatch(name, &values)),
    };
    Ok(kernel.call(values))
}

/// Finds the first match, or with `is_global` all matches that do not overlap.
fn find_matches(regex: &Regex, text: &str, is_global: bool) -> RegexResult<Vec<RegexMatch>> {
    let mut matches = Vec::new();
    let mut start = 0;
    while start <= text.len()
        && (is_global || matches.is_empty())
        && let Some(matched) = regex.find(text, start)?
    {
        start = matched.range.end;
        // After an empty match the search moves on by one character, so that it ends.
        if matched.range.is_empty() {
            start += text[start..].chars().next().map_or(1, char::len_utf8);
        }
        matches.push(matched);
    }
    Ok(matches)
}

/// Computes `regexp_replace`. In the replacement, `\1` to `\9` stand for the groups, `\&` for the whole match,
/// and `\\` for a backslash.
fn replace_matches(regex: &Regex, text: &str, replacement: &str, is_global: bool) -> RegexResult<String> {
    let mut replaced = String::new();
    let mut copied = 0;
    for matched in find_matches(regex, text, is_global)? {
        replaced += &text[copied..matched.range.start];
        copied = matched.range.end;
        let mut rest = replacement.chars().peekable();
        while let Some(character) = rest.next() {
            if replaced.len() > MAX_TEXT_BYTES {
                return Err("its replacements make more than 512 MiB of text");
            }
            match rest.next_if(|next| character == '\\' && matches!(next, '1'..='9' | '&' | '\\')) {
                None | Some('\\') => replaced.push(character),
                Some(reference) => {
                    let number = reference.to_digit(10).unwrap_or(0) as usize;
                    replaced += matched.group(text, number)?.unwrap_or_default();
                }
            }
        }
    }
    Ok(replaced + &text[copied..])
}
