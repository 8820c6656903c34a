//! Refuses each `${...}` in a job file that nothing fills in. It would otherwise become part of a name or a value.

use rowferry_core::{Result, fault};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

use crate::yaml::{self, Checked, at};

/// [`crate::params::Binder`] fills in parameters in the values of these keys, and in those of a load's `columns`.
const WITH_PARAMETERS: [&str; 8] = ["table", "tables", "files", "file", "query", "where", "sql", "set"];
/// These keys hold prose, except for `script`, which is checked once its text is known.
const UNCHECKED: [&str; 4] = ["description", "owner", "administrator", "script"];

/// Any YAML value. The file is read in this form, so that no key can be overlooked.
enum Node {
    Text(String),
    List(Vec<Spanned<Node>>),
    Pairs(Vec<(Spanned<String>, Spanned<Node>)>),
    Other,
}

/// Checks every key and value of a job file, apart from those in [`UNCHECKED`].
pub(crate) fn check_file(text: &str) -> Checked<()> {
    let Node::Pairs(keys) = yaml::parse(text)? else { return Ok(()) };
    for (key, value) in &keys {
        match &value.value {
            Node::List(steps) if key.value == "steps" => steps.iter().try_for_each(check_step)?,
            _ if UNCHECKED.contains(&key.value.as_str()) => {}
            // `false` means that no parameter is filled in outside the steps.
            _ => check_node(value, false)?,
        }
    }
    Ok(())
}

/// Checks the keys of one step, and allows parameters only in those that take them.
fn check_step(step: &Spanned<Node>) -> Checked<()> {
    let Node::Pairs(keys) = &step.value else { return Ok(()) };
    for (key, value) in keys {
        let key = key.value.as_str();
        let is_mapping = key == "columns" && matches!(value.value, Node::Pairs(_));
        if key == "overrides"
            && let Node::Pairs(entries) = &value.value
        {
            // An entry has some of a step's keys.
            entries.iter().try_for_each(|(_, keys)| check_step(keys))?;
        } else if !UNCHECKED.contains(&key) {
            check_node(value, is_mapping || WITH_PARAMETERS.contains(&key))?;
        }
    }
    Ok(())
}

/// Checks a value and all that is nested in it. The keys of a mapping never take parameters.
fn check_node(node: &Spanned<Node>, takes_parameters: bool) -> Checked<()> {
    match &node.value {
        Node::Text(text) => at(node, check_text(text, takes_parameters)),
        Node::List(items) => items.iter().try_for_each(|item| check_node(item, takes_parameters)),
        Node::Pairs(pairs) => pairs.iter().try_for_each(|(key, value)| {
            at(key, check_text(&key.value, false))?;
            check_node(value, takes_parameters)
        }),
        Node::Other => Ok(()),
    }
}

/// Refuses any placeholder, except for a parameter or an agent's value in a text that `takes_parameters`.
fn check_text(text: &str, takes_parameters: bool) -> Result<()> {
    for placeholder in placeholders(text) {
        if !placeholder.starts_with("${param.") && !placeholder.starts_with(crate::agent_values::OPENING) {
            return Err(fault!(BadJob, "nothing fills in `{placeholder}`").with_hint(
                "write `${agent.name}`, `${agent.LABEL}`, or `${param.NAME}`, and pass --param NAME=VALUE. If the text \
                 itself is meant, write `'$' || '{...}'` in SQL, or `$[{]...[}]` in `files`",
            ));
        } else if !takes_parameters {
            return Err(fault!(BadJob, "`{placeholder}` is not filled in here").with_hint(format!(
                "a parameter works in `{}` and the values of a load's `columns`",
                WITH_PARAMETERS.join("`, `")
            )));
        }
    }
    Ok(())
}

/// Refuses placeholders in a script, outside its comments. A script that fills in templates of its own with `gsub`
/// may have them, unless they name the job's parameters.
pub(crate) fn check_script(text: &str) -> Result<()> {
    let mut patterns = text.split("gsub").skip(1).filter_map(|call| call.split(['"', '\'']).nth(1));
    let fills_templates = patterns.any(|pattern| pattern.contains('$') && pattern.contains('{'));
    let code = text.lines().filter_map(|line| line.split("--").next());
    for placeholder in code.flat_map(placeholders) {
        if placeholder.starts_with("${param.") || !fills_templates {
            // `S` in the hint is the Lua table through which a script learns about its run.
            return Err(fault!(BadJob, "nothing fills in `{placeholder}` in a script").with_hint(
                "S has the job, run and agent, and a map's `set` takes \
                 parameters. If the text itself is meant, write `\"$\" .. \"{...}\"`",
            ));
        }
    }
    Ok(())
}

/// Returns each `${...}` that starts with a name. SQL has other uses for these signs: `${1}` is a group of a regular
/// expression, and `$${a,b}$$` a quoted array.
fn placeholders(text: &str) -> impl Iterator<Item = &str> {
    text.match_indices("${").filter_map(|(start, _)| {
        let placeholder = &text[start..=start + text[start..].find('}')?];
        let name = placeholder.trim_start_matches(['$', '{', ' ']);
        let before_tag = text[..start].trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        let quote = before_tag.strip_suffix('$').map(|before_quote| &text[before_quote.len()..=start]);
        let is_dollar_quoted = quote.is_some_and(|quote| text[start..].contains(quote));
        let is_named = name.starts_with(|c: char| c.is_alphabetic() || c == '_');
        (is_named && !is_dollar_quoted).then_some(placeholder)
    })
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(AnyNode)
    }
}

/// The serde visitor that builds a [`Node`].
struct AnyNode;

impl<'de> Visitor<'de> for AnyNode {
    type Value = Node;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("any value")
    }

    fn visit_str<E>(self, text: &str) -> Result<Node, E> {
        Ok(Node::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose()).collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut pairs: A) -> Result<Node, A::Error> {
        std::iter::from_fn(|| pairs.next_entry().transpose()).collect::<Result<_, _>>().map(Node::Pairs)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Node, E> {
        Ok(Node::Other)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Node, E> {
        Ok(Node::Other)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Node, E> {
        Ok(Node::Other)
    }

    fn visit_i128<E>(self, _: i128) -> Result<Node, E> {
        Ok(Node::Other)
    }

    fn visit_u128<E>(self, _: u128) -> Result<Node, E> {
        Ok(Node::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Node, E> {
        Ok(Node::Other)
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Other)
    }
}

#[cfg(test)]
mod tests {
    use crate::Job;

    fn check(keys: &str) -> Result<(), String> {
        let job = format!("name: j\ndescription: '${{ANY}}'\nsteps:\n- {{ transfer: t, from: db, {keys} }}");
        let checked = Job::parse_with(&job, |_, _| Ok(crate::ScriptFacts::default()));
        checked.map(drop).map_err(|error| format!("{}: {error}", error.line))
    }

    #[test]
    fn a_placeholder_that_nothing_fills_in_is_refused() {
        for (keys, message) in [
            ("table: '${ENV}_prices'", "4: nothing fills in `${ENV}`"),
            ("table: t, where: \"store = '${agent}'\"", "4: nothing fills in `${agent}`"),
            ("tables: [a, '${{ params.b }}']", "4: nothing fills in `${{ params.b }`"),
            ("table: '${param.a}${ param.b}'", "4: nothing fills in `${ param.b}`"),
            ("table: t, cursor: '${param.c}'", "4: `${param.c}` is not filled in here"),
            ("table: t, columns: ['${param.c}']", "4: `${param.c}` is not filled in here"),
            ("table: t, types: { '${param.c}': text }", "4: `${param.c}` is not filled in here"),
            ("table: t, script: 'O.a = \"${ENV}\"'", "4: nothing fills in `${ENV}` in a script"),
        ] {
            let error = check(keys).unwrap_err();
            assert!(error.starts_with(message), "{error}");
        }
    }

    #[test]
    fn other_uses_of_the_signs_stay() {
        for keys in [
            "table: '${param.t}', where: \"a = '$${param.price}'\", retries: 2",
            "query: \"select $${a,b}$$::text[], $q${a}$q$, regexp_replace(a, '(.)', '${1}x'), \
             '$' || '{a}' from t\"",
            "table: t, script: 'O.a = (\"${name}\"):gsub(\"${(%w+)}\", I)'",
            "files: a.csv, options: { null: .nan, skip_rows: 1, header: true }, \
             columns: [1e999, null, 99999999999999999999999]",
        ] {
            assert_eq!(check(keys), Ok(()));
        }
    }
}
