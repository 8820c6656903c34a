//! A Lua state that reaches nothing, and the user's text as a function in it.

use std::sync::Mutex;

use mlua::chunk::ChunkMode;
use mlua::{Function, HookTriggers, Lua, LuaOptions, StdLib, Table, VmState};
use rowferry_types::{Result, fault};

use crate::Side;
use crate::error::{CHUNK, to_fault};

const MEMORY: usize = 256 << 20;
const INSTRUCTIONS_A_TICK: u32 = 100_000;
const TICKS_A_RECORD: u32 = 200;
/// In the order in which the driver passes them.
const NAMES: [&str; 12] = ["I", "B", "O", "F", "S", "W", "V", "X", "SELECT", "SKIP", "ERROR", "UNCHANGED"];

pub(crate) fn open() -> mlua::Result<Lua> {
    let lua =
        Lua::new_with(StdLib::STRING | StdLib::TABLE | StdLib::MATH | StdLib::UTF8, LuaOptions::default())?;
    lua.set_memory_limit(MEMORY)?;
    Ok(lua)
}

/// Counting instructions halves Lua's speed, and a text without any of these words runs each of its own just once.
pub(crate) fn may_loop(text: &str) -> bool {
    // A word may follow a number without a space.
    text.split(|c: char| !c.is_ascii_alphabetic()).any(|word| {
        ["while", "for", "repeat", "goto", "function"].iter().any(|keyword| word.ends_with(keyword))
    })
}

/// `record` gives a number that changes with each record.
pub(crate) fn limit_instructions(lua: &Lua, record: Function) -> mlua::Result<()> {
    let spent = Mutex::new((0i64, 0u32));
    lua.set_global_hook(HookTriggers::new().every_nth_instruction(INSTRUCTIONS_A_TICK), move |lua, _| {
        let (now, mut spent) = (record.call(())?, spent.lock().unwrap_or_else(std::sync::PoisonError::into_inner));
        *spent = (now, if spent.0 == now { spent.1 + 1 } else { 0 });
        if spent.1 <= TICKS_A_RECORD {
            return Ok(VmState::Continue);
        }
        let own_line = |frame: &mlua::debug::Debug<'_>| frame.current_line().filter(|_| frame.source().short_src.is_some_and(|name| name == CHUNK));
        let line = (0..).map_while(|level| lua.inspect_stack(level, own_line)).flatten().next().unwrap_or(1);
        Err(mlua::Error::external(fault!(
            LimitExceeded,
            "one record took over 20 million instructions; look for a loop that never ends, around line {line}"
        )))
    })
}

/// A function that takes the buffers and gives the script's body. They are constants, so Lua itself refuses to
/// replace one. All this stands on the first line, so the script's lines keep their numbers.
pub(crate) fn compile(lua: &Lua, text: &str, globals: Table) -> mlua::Result<Function> {
    let constants = NAMES.map(|name| format!("{name} <const>")).join(", ");
    let whole = format!("local {constants} = ...; return function() {text}\nend");
    lua.load(whole)
        .set_name(format!("={CHUNK}"))
        .set_mode(ChunkMode::Text)
        .set_environment(globals)
        .into_function()
}

pub(crate) fn check(text: &str, side: Side) -> Result<()> {
    let compiled = open().and_then(|lua| {
        lua.load(text).set_name(format!("={CHUNK}")).set_mode(ChunkMode::Text).into_function()?;
        compile(&lua, text, lua.create_table()?).map(drop)
    });
    compiled.map_err(|error| to_fault(&error))?;
    let Some(name) = ["I", "B"].into_iter().find(|name| side == Side::Target && uses(text, name)) else {
        return Ok(());
    };
    let has_it = |line: &str| {
        line.split("--")
            .next()
            .unwrap_or_default()
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .any(|word| word == name)
    };
    let line = text.lines().position(has_it).unwrap_or(0) + 1;
    Err(fault!(
        BadJob,
        "{CHUNK} line {line}: a load has no buffer {name}; use O, or move the script to the transfer"
    ))
}

/// By the compiler's own count, so that a word in a string or a comment is no use.
pub(crate) fn uses(text: &str, buffer: &str) -> bool {
    let outer_names = |declared: &str| {
        let lua = open()?;
        let chunk = format!("local {declared}; return function() local _ = _ENV; do {text}\nend end");
        lua.load(chunk).set_mode(ChunkMode::Text).eval::<Function>().map(|body| body.info().num_upvalues)
    };
    matches!((outer_names(buffer), outer_names("_ROWFERRY")), (Ok(with), Ok(without)) if with > without)
}
