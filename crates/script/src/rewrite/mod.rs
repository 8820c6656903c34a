//! Replaces the operators that Lua can get silently wrong with calls of the functions in `operators.lua`.
//!
//! Metamethods cannot do this. Lua asks for none when `==` meets two types, when integers overflow, or when a
//! decimal or a date is a table's key. So `a + b` becomes `_rowferry_add(a, b, "a + b")`, and `t[k]` becomes
//! `t[_rowferry_key(k)]`. No line break is added or removed, so errors keep their line numbers.
//!
//! Lua has compiled the script before, which also limits its nesting. It is therefore enough to find the
//! expressions, and to pass over whatever stands between them.

mod tokens;

use std::cmp::Reverse;
use std::ops::Range;

use tokens::{Kind, Token, tokens};

/// What comes before each name of [`FUNCTIONS`] in the rewritten script.
pub(crate) const PREFIX: &str = "_rowferry_";
pub(crate) const FUNCTIONS: [&str; 11] = [
    "add",
    "subtract",
    "multiply",
    "divide",
    "floor_divide",
    "negate",
    "equal",
    "equal_field",
    "equal_unpadded",
    "equal_uuid",
    "key",
];

/// The columns whose texts can differ and still mean the same.
#[derive(Default)]
pub(crate) struct LooseColumns<'a> {
    /// `char(n)` columns, whose trailing spaces are no part of their value.
    pub padded: Vec<&'a str>,
    pub uuids: Vec<&'a str>,
}

/// The keywords that cannot start an expression.
const KEYWORDS: [&str; 17] = [
    "and", "break", "do", "else", "elseif", "end", "for", "goto", "if", "in", "local", "or", "repeat",
    "return", "then", "until", "while",
];

/// The binary operators, from those that bind most loosely. Unary ones come just before `^`.
const PRECEDENCE: [&[&str]; 11] = [
    &["or"],
    &["and"],
    &["<", ">", "<=", ">=", "~=", "=="],
    &["|"],
    &["~"],
    &["&"],
    &["<<", ">>"],
    &[".."],
    &["+", "-"],
    &["*", "/", "//", "%"],
    &["^"],
];
const POWER: usize = PRECEDENCE.len() - 1;

/// An error quotes at most this many tokens of an expression.
const QUOTED_TOKENS: usize = 20;

pub(crate) fn with_exact_operators(script: &str, columns: &LooseColumns<'_>) -> String {
    let mut rewriter = Rewriter { script, columns, tokens: tokens(script), next: 0, edits: Vec::new() };
    rewriter.scan_until("");
    let mut rewritten = String::new();
    let mut copied = 0;
    // Inner expressions are edited first. They must close first, and open last.
    let mut edits: Vec<(usize, Edit)> = rewriter.edits.into_iter().enumerate().collect();
    edits.sort_by_key(|(order, edit)| match edit.role {
        Role::Close => (edit.bytes.start, edit.role, *order, Reverse(0)),
        Role::Open | Role::Replace => (edit.bytes.start, edit.role, 0, Reverse(*order)),
    });
    for (_, edit) in edits {
        rewritten += &script[copied..edit.bytes.start];
        rewritten += &edit.text;
        copied = edit.bytes.end;
    }
    rewritten + &script[copied..]
}

struct Edit {
    bytes: Range<usize>,
    role: Role,
    text: String,
}

/// In the order that edits at one offset take.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Close,
    Open,
    Replace,
}

struct Rewriter<'a> {
    script: &'a str,
    columns: &'a LooseColumns<'a>,
    tokens: Vec<Token<'a>>,
    /// The index of the first token that has not been read.
    next: usize,
    edits: Vec<Edit>,
}

impl<'a> Rewriter<'a> {
    /// The text of a token that is yet to come. It is empty after the last one.
    fn peek(&self, ahead: usize) -> &'a str {
        self.tokens.get(self.next + ahead).map_or("", |token| token.text)
    }

    /// Rewrites all expressions up to the token `closing`, and reads that too.
    fn scan_until(&mut self, closing: &str) {
        while let Some(token) = self.tokens.get(self.next).copied() {
            if self.starts_expression() {
                self.expression(0);
                // A bracket here starts a statement, and must not become a call of a rewritten expression.
                if let Some(bracket) = self.tokens.get(self.next).filter(|token| token.text == "(") {
                    self.edit(bracket.start..bracket.start, Role::Open, ";".into());
                }
                continue;
            }
            self.next += 1;
            match token.text {
                text if text == closing => return,
                "do" | "if" => self.scan_until("end"),
                "[" => self.table_key(),
                _ => {}
            }
        }
    }

    fn starts_expression(&self) -> bool {
        match self.tokens.get(self.next) {
            Some(Token { kind: Kind::Symbol, text, .. }) => ["(", "{", "...", "-", "#", "~"].contains(text),
            Some(token) => !KEYWORDS.contains(&token.text),
            None => false,
        }
    }

    /// Reads an expression whose binary operators have at least the precedence `least`.
    fn expression(&mut self, least: usize) {
        let first = self.next;
        self.operand();
        while let Some(precedence) = self.binary_operator().filter(|precedence| *precedence >= least) {
            let operator = self.next;
            let binds_rightwards = matches!(self.peek(0), ".." | "^");
            self.next += 1;
            self.expression(if binds_rightwards { precedence } else { precedence + 1 });
            self.rewrite_binary(first, operator);
        }
    }

    /// The precedence of the next token. The `<` of `local x <const>` is no operator.
    fn binary_operator(&mut self) -> Option<usize> {
        if self.peek(0) == "<" && matches!(self.peek(1), "const" | "close") && self.peek(2) == ">" {
            self.next += 3;
            return None;
        }
        PRECEDENCE.iter().position(|operators| operators.contains(&self.peek(0)))
    }

    fn operand(&mut self) {
        let first = self.next;
        let Some(token) = self.tokens.get(first).copied() else { return };
        self.next += 1;
        match token.text {
            "-" | "not" | "#" | "~" => {
                self.expression(POWER);
                let is_negative_number =
                    matches!(self.tokens[first + 1..self.next], [Token { kind: Kind::Number, .. }]);
                if token.text == "-" && !is_negative_number {
                    self.call("negate", first, first, "");
                }
            }
            "function" => self.scan_until("end"),
            "{" => self.scan_until("}"),
            "(" => {
                self.scan_until(")");
                self.suffixes();
            }
            "nil" | "true" | "false" => {}
            _ if token.kind == Kind::Word => self.suffixes(),
            _ => {}
        }
    }

    /// Reads the fields, keys and arguments that follow a name or a bracket.
    fn suffixes(&mut self) {
        while let Some(token) = self.tokens.get(self.next).copied() {
            if token.kind != Kind::String && ![".", ":", "[", "(", "{"].contains(&token.text) {
                return;
            }
            self.next += 1;
            match token.text {
                "." | ":" => self.next = self.tokens.len().min(self.next + 1),
                "[" => self.table_key(),
                "(" => self.scan_until(")"),
                "{" => self.scan_until("}"),
                _ => {}
            }
        }
    }

    /// Reads what follows a `[`, with its `]`.
    fn table_key(&mut self) {
        let first = self.next;
        self.scan_until("]");
        if let [start, .., _, bracket] | [start @ Token { kind: Kind::Word, .. }, bracket] =
            self.tokens[first..self.next]
        {
            self.edit(start.start..start.start, Role::Open, format!("{PREFIX}key("));
            self.edit(bracket.start..bracket.start, Role::Close, ")".into());
        }
    }

    /// The expression starts at the token `first`, and has just been read.
    fn rewrite_binary(&mut self, first: usize, operator: usize) {
        let operands = [&self.tokens[first..operator], &self.tokens[operator + 1..self.next]];
        let symbol = self.tokens[operator].text;
        let function = match symbol {
            "+" => Some("add"),
            "-" => Some("subtract"),
            "*" => Some("multiply"),
            "/" => Some("divide"),
            "//" => Some("floor_divide"),
            "==" | "~=" => self.equality(operands),
            _ => None,
        };
        if let Some(function) = function {
            self.call(function, first, operator, if symbol == "~=" { "not " } else { "" });
        }
    }

    /// The function that compares these operands, or `None` where Lua's own `==` is right.
    fn equality(&self, operands: [&[Token<'_>]; 2]) -> Option<&'static str> {
        let fields: Vec<&str> = operands.into_iter().filter_map(field_name).collect();
        let has_literal_text =
            operands.iter().any(|operand| matches!(operand, [Token { kind: Kind::String, .. }]));
        if fields.iter().any(|name| self.columns.uuids.contains(name)) {
            Some("equal_uuid")
        } else if has_literal_text && fields.iter().any(|name| self.columns.padded.contains(name)) {
            Some("equal_unpadded")
        } else if operands.into_iter().any(equals_only_itself) {
            None
        } else if fields.is_empty() {
            Some("equal")
        } else {
            Some("equal_field")
        }
    }

    /// Makes a call of the expression from the token `first` to the last one read.
    fn call(&mut self, function: &str, first: usize, operator: usize, negation: &str) {
        let start = self.tokens[first].start;
        let end = self.tokens[self.next - 1].end();
        let quoted_end = self.tokens[self.next.min(first + QUOTED_TOKENS) - 1].end();
        let escaped: String =
            self.script[start..quoted_end].bytes().map(|byte| format!("\\{byte:03}")).collect();
        let separator = if operator == first { "" } else { "," };
        let operator = self.tokens[operator];
        // Brackets prevent a tail call, which would take the script's line out of an error. They also count against
        // Lua's limit on nesting, so they are left out where they can be.
        let is_returned =
            first > 0 && self.tokens[first - 1].text == "return" && self.binary_operator().is_none();
        let [opening, closing] = if is_returned || !negation.is_empty() { ["(", ")"] } else { [" ", ""] };
        self.edit(start..start, Role::Open, format!("{opening}{negation}{PREFIX}{function}("));
        self.edit(operator.start..operator.end(), Role::Replace, separator.into());
        self.edit(end..end, Role::Close, format!(", '{escaped}'){closing}"));
    }

    fn edit(&mut self, bytes: Range<usize>, role: Role, text: String) {
        self.edits.push(Edit { bytes, role, text });
    }
}

/// The name in `I.name` or `I["name"]`, and likewise for the other buffers that hold a row.
fn field_name<'a>(operand: &[Token<'a>]) -> Option<&'a str> {
    let (buffer, rest) = operand.split_first()?;
    match rest {
        _ if !["I", "B", "O", "F"].contains(&buffer.text) => None,
        [Token { text: ".", .. }, name] => Some(name.text),
        [Token { text: "[", .. }, name, _] => Some(name.text.trim_matches(['"', '\''])),
        _ => None,
    }
}

/// Whether it is `nil`, or a literal text that spells no number, date or truth. Lua's own `==` is right for these.
fn equals_only_itself(operand: &[Token<'_>]) -> bool {
    let [token] = operand else { return false };
    if token.kind != Kind::String {
        return token.text == "nil";
    }
    let text = token.text.trim_matches(['"', '\'', '[', ']', '=']);
    !text.contains(|c: char| c.is_ascii_digit() || c == '\\') && crate::compare::truth_of(text).is_none()
}

#[cfg(test)]
mod tests;
