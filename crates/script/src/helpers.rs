//! The functions that a script has beside Lua's own. Each gives nil for nil, as SQL's do for NULL.

use aws_lc_rs::digest::{SHA256, digest};
use mlua::{FromLuaMulti, IntoLua, Lua, Table, Value};

use crate::decimal::{self, Decimal};
use crate::json;
use crate::moment::{Moment, Sort};

fn add<A: FromLuaMulti, R: IntoLua>(
    lua: &Lua,
    table: &Table,
    name: &str,
    work: impl Fn(&Lua, Value, A) -> mlua::Result<R> + Send + 'static,
) -> mlua::Result<()> {
    let function = move |lua: &Lua, (first, rest): (Value, A)| {
        (!first.is_nil()).then(|| work(lua, first, rest)).transpose()
    };
    table.set(name, lua.create_function(function)?)
}

pub(crate) fn all(lua: &Lua) -> mlua::Result<Table> {
    let (helpers, json) = (lua.create_table()?, lua.create_table()?);
    add(lua, &helpers, "decimal", |_, value, ()| decimal::from_lua(&value).map(Decimal))?;
    add(lua, &helpers, "round", |_, value, places| decimal::round(&value, places))?;
    for sort in [Sort::Date, Sort::Local, Sort::Instant] {
        add(lua, &helpers, sort.name(), move |_, value, format: Option<String>| {
            Ok(Moment::from_lua(&value, format.as_deref())?.as_sort(sort))
        })?;
    }
    helpers.set(
        "now",
        lua.create_function(|_, ()| {
            Moment::at(Sort::Instant, i128::from(chrono::Utc::now().timestamp_micros()) * 1000)
        })?,
    )?;
    add(lua, &helpers, "sha256", |_, value, ()| {
        let bytes = value
            .as_string()
            .map_or_else(|| value.to_string().map(Vec::from), |text| Ok(text.as_bytes().to_vec()))?;
        Ok(hex::encode(digest(&SHA256, &bytes)))
    })?;
    add(lua, &helpers, "mask", |_, value, shown: Option<usize>| {
        let text = value.to_string()?;
        // A short value would otherwise show whole.
        let hidden = text
            .chars()
            .count()
            .checked_sub(shown.unwrap_or(0))
            .filter(|hidden| *hidden > 0)
            .unwrap_or(usize::MAX);
        Ok(text
            .chars()
            .enumerate()
            .map(|(place, letter)| if place < hidden { '*' } else { letter })
            .collect::<String>())
    })?;
    add(lua, &helpers, "trim", |_, value, ()| Ok(value.to_string()?.trim().to_owned()))?;
    add(lua, &helpers, "upper", |_, value, ()| Ok(value.to_string()?.to_uppercase()))?;
    add(lua, &helpers, "lower", |_, value, ()| Ok(value.to_string()?.to_lowercase()))?;
    add(lua, &json, "encode", |_, value, ()| json::encode(&value, json::Form::Plain))?;
    add(lua, &json, "decode", |lua, value, ()| json::decode(lua, &value.to_string()?, json::Form::Plain))?;
    json.set("null", Value::NULL)?;
    helpers.set("json", json)?;
    Ok(helpers)
}
