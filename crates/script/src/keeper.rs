//! [`Plain::keep`] as a function of Lua's C interface. mlua's own callbacks would double the cost of a write.

#![allow(unsafe_code, reason = "it reads three arguments off Lua's stack")]

use std::ffi::c_int;
use std::sync::Arc;

use mlua::{Function, Lua, ffi};

use crate::plain::{Plain, Value};

/// `keep(place, row, value)`, which gives a boolean. A state has at most one.
pub(crate) fn function(lua: &Lua, plain: Arc<Plain>) -> mlua::Result<Function> {
    let address = Arc::as_ptr(&plain).cast_mut().cast();
    lua.set_app_data(plain);
    // SAFETY: it leaves one value on the stack, and owns nothing that an error of Lua's could skip.
    unsafe {
        lua.exec_raw((), |state| {
            ffi::lua_pushlightuserdata(state, address);
            ffi::lua_pushcclosure(state, keep, 1);
        })
    }
}

/// # Safety
/// Only Lua calls it, as the closure that [`function`] makes.
unsafe extern "C-unwind" fn keep(state: *mut ffi::lua_State) -> c_int {
    // SAFETY: the state's app data keeps the upvalue's target alive, and the stack keeps the string. None of these
    // calls converts a value or allocates, so none raises an error; and Lua leaves room on the stack for a result.
    unsafe {
        let plain = &*ffi::lua_touserdata(state, ffi::lua_upvalueindex(1)).cast::<Plain>();
        let value = if ffi::lua_isinteger(state, 3) != 0 {
            Some(Value::Whole(ffi::lua_tointeger(state, 3)))
        } else if ffi::lua_type(state, 3) == ffi::LUA_TSTRING {
            let mut length = 0;
            let start = ffi::lua_tolstring(state, 3, &raw mut length);
            Some(Value::Text(std::slice::from_raw_parts(start.cast(), length)))
        } else {
            None
        };
        let [place, row] =
            [1, 2].map(|index| usize::try_from(ffi::lua_tointeger(state, index)).unwrap_or(usize::MAX));
        ffi::lua_pushboolean(state, value.is_some_and(|value| plain.keep(place, row, value)).into());
    }
    1
}
