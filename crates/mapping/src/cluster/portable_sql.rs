//! Writes a planned query as *portable* SQL, which gives the same answer on a cluster's unchanged DataFusion.
//!
//! The query's syntax tree has a call of the marker function for each operation. A *binding* is the expression that
//! the binder has made of one such call. Each call is replaced here by the SQL of its binding, in which every
//! kernel, that is, every function that rowferry computes itself, is replaced by the portable SQL that it carries.

use std::collections::HashMap;
use std::ops::ControlFlow;

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Case, Expr, Operator};
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::ast::{FunctionArguments, Ident, ObjectName, VisitMut, VisitorMut};
use rowferry_core::{Result, fault, quote};

use crate::bind::aggregate_call::aggregate_name_and_arguments;
use crate::bind::binder::Binding;
use crate::bind::kernel::Kernel;
use crate::bind::moving_sum;
use crate::error::{not_portable, planning_fault};
use crate::sql_tree::{positional_argument, positional_arguments};
use crate::syntax::MarkerCall;

/// The most bytes of SQL for one kernel. SQL that checks a value repeats its operands, so the SQL of a deep expression
/// grows quickly.
const MAX_KERNEL_SQL: usize = 1 << 18;

/// Writes a text literal.
pub(super) fn quote_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// Writes a cast to an exact Arrow type, which SQL's own type names cannot express.
pub(super) fn arrow_cast_sql(sql: &str, to: &DataType) -> String {
    format!("arrow_cast({sql}, {})", quote_text(&to.to_string()))
}

/// Writes the whole query, or refuses it. `bindings` are indexed by the numbers in the marker's calls.
pub(super) fn write_query(mut query: ast::Query, bindings: &HashMap<usize, Binding>) -> Result<String> {
    if query.visit(&mut FindExtendedWindow).is_break() {
        return Err(fault!(
            Unsupported,
            "a cluster cannot extend a named window, as in `over (w order by x)`"
        )
        .with_hint("write the whole window out"));
    }
    let _ = query.visit(&mut QuoteNames);
    // Operands are visited before their operation, so each call finds its operands written already.
    let visited = ast::visit_expressions_mut(&mut query, |expr| match replace_by_sql(expr, bindings) {
        Ok(()) => ControlFlow::Continue(()),
        Err(fault) => ControlFlow::Break(fault),
    });
    match visited {
        ControlFlow::Continue(()) => Ok(query.to_string()),
        ControlFlow::Break(fault) => Err(fault),
    }
}

/// Replaces a quoted literal or a call of the marker by its finished SQL. Any other expression stays.
fn replace_by_sql(expr: &mut ast::Expr, bindings: &HashMap<usize, Binding>) -> Result<()> {
    if let ast::Expr::Value(literal) = expr
        && let Some(sql) = quoted_literal_sql(&literal.value)
    {
        *expr = verbatim(sql);
    }
    if let Some(call) = MarkerCall::read(expr) {
        let sql = match bindings.get(&call.number) {
            Some(binding) => BindingWriter::new(binding, &call.operands).write(&binding.result)?,
            // The call is inside a named window that the query never uses, so it was not planned and has no binding.
            None => "NULL".into(),
        };
        *expr = verbatim(sql);
    }
    Ok(())
}

/// Puts finished SQL into a syntax tree. It poses as an unquoted name, which is printed as it is.
fn verbatim(sql: String) -> ast::Expr {
    ast::Expr::Identifier(Ident::new(sql))
}

/// Stops at a window that extends a named one. Ballista ignores the name in `over (w order by x)`, and with it that
/// window's partitions.
struct FindExtendedWindow;

impl FindExtendedWindow {
    fn check(window: &ast::WindowSpec) -> ControlFlow<()> {
        if window.window_name.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl VisitorMut for FindExtendedWindow {
    type Break = ();

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<()> {
        for definition in &select.named_window {
            if let ast::NamedWindowExpr::WindowSpec(window) = &definition.1 {
                Self::check(window)?;
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<()> {
        if let ast::Expr::Function(call) = expr
            && let Some(ast::WindowType::WindowSpec(window)) = &call.over
        {
            return Self::check(window);
        }
        ControlFlow::Continue(())
    }
}

/// Rewrites each quoted name with rowferry's own quoting. The parser's own printer does not double a quote if a
/// backslash or another quote precedes it, which would let a name or a job's parameter end its quotes.
struct QuoteNames;

impl VisitorMut for QuoteNames {
    type Break = ();

    fn pre_visit_ident(&mut self, name: &mut Ident) -> ControlFlow<()> {
        if name.quote_style.is_some() {
            *name = Ident::new(quote(&name.value));
        }
        ControlFlow::Continue(())
    }
}

/// Writes a literal that has quotes, for the same reason as [`QuoteNames`]. A number or the like gives `None`.
fn quoted_literal_sql(value: &ast::Value) -> Option<String> {
    match value {
        ast::Value::HexStringLiteral(digits) => Some(format!("X{}", quote_text(digits))),
        other => other.clone().into_string().map(|text| quote_text(&text)),
    }
}

/// Writes the SQL of one binding.
struct BindingWriter<'a> {
    /// The planned operands, each with its SQL, which has been written already.
    written: Vec<(&'a Expr, String)>,
    /// The call of an aggregate or a window function as the user wrote it, if that is what was bound.
    aggregate_call: Option<&'a ast::Function>,
    /// The first sort key of that call's window, as it was planned before the call was bound.
    window_key: Option<&'a Expr>,
}

impl<'a> BindingWriter<'a> {
    /// `operands` are the binding's operands in the syntax tree.
    fn new(binding: &'a Binding, operands: &[&'a ast::Expr]) -> Self {
        let operand_sql = |expr: &ast::Expr| match expr {
            ast::Expr::Identifier(_) | ast::Expr::CompoundIdentifier(_) | ast::Expr::Value(_) => {
                expr.to_string()
            }
            _ => format!("({expr})"),
        };
        let mut written: Vec<_> =
            binding.operands.iter().zip(operands.iter().copied().map(operand_sql)).collect();
        let mut aggregate_call = None;
        let mut window_key = None;
        if let ([planned], [ast::Expr::Function(call)]) = (&binding.operands[..], operands)
            && let Some((_, arguments)) = aggregate_name_and_arguments(planned)
        {
            written.extend(arguments.iter().zip(positional_arguments(call).into_iter().map(operand_sql)));
            aggregate_call = Some(call);
            window_key = first_window_key(planned);
            if let Some(key) = window_key
                && let Some(ast::WindowType::WindowSpec(window)) = &call.over
                && let [only] = &window.order_by[..]
            {
                written.push((key, operand_sql(&only.expr)));
            }
        }
        Self { written, aggregate_call, window_key }
    }

    /// Writes the binding's result or a part of it.
    fn write(&self, expr: &Expr) -> Result<String> {
        if let Expr::Literal(value, _) = expr {
            return literal_sql(value);
        }
        if let Some((_, sql)) = self.written.iter().find(|(operand, _)| *operand == expr) {
            return Ok(sql.clone());
        }
        if let Some((kernel, arguments)) = Kernel::called_by(expr) {
            return self.write_kernel(kernel, arguments);
        }
        Ok(match expr {
            Expr::Column(column) => column.quoted_flat_name(),
            Expr::Cast(cast) => arrow_cast_sql(&self.write(&cast.expr)?, cast.field.data_type()),
            // DataFusion prints this operator as BIT_XOR, which it does not parse.
            Expr::BinaryExpr(pair) if pair.op == Operator::BitwiseXor => {
                format!("({} ^ {})", self.write(&pair.left)?, self.write(&pair.right)?)
            }
            Expr::BinaryExpr(pair) => {
                format!("({} {} {})", self.write(&pair.left)?, pair.op, self.write(&pair.right)?)
            }
            Expr::Not(operand) => format!("(NOT {})", self.write(operand)?),
            Expr::Like(like) => format!("({} LIKE {})", self.write(&like.expr)?, self.write(&like.pattern)?),
            Expr::InList(test) => {
                format!("({} IN ({}))", self.write(&test.expr)?, self.write_list(&test.list)?)
            }
            Expr::ScalarFunction(call) => format!("\"{}\"({})", call.name(), self.write_list(&call.args)?),
            Expr::Case(case) => self.write_case(case)?,
            other => self.write_aggregate(other)?,
        })
    }

    fn write_list(&self, expressions: &[Expr]) -> Result<String> {
        Ok(expressions.iter().map(|expr| self.write(expr)).collect::<Result<Vec<_>>>()?.join(", "))
    }

    fn write_case(&self, case: &Case) -> Result<String> {
        let mut sql = String::from("CASE ");
        if let Some(subject) = &case.expr {
            sql += &self.write(subject)?;
        }
        for (when, then) in &case.when_then_expr {
            sql += &format!(" WHEN {} THEN {}", self.write(when)?, self.write(then)?);
        }
        let otherwise = match &case.else_expr {
            Some(otherwise) => self.write(otherwise)?,
            None => "NULL".into(),
        };
        Ok(format!("{sql} ELSE {otherwise} END"))
    }

    /// Fills the arguments in for `$1`, `$2` and so on in the kernel's portable SQL, or refuses a kernel without any.
    fn write_kernel(&self, kernel: &Kernel, arguments: &[Expr]) -> Result<String> {
        let template = kernel.portable_sql.as_deref().ok_or_else(|| not_portable(&kernel.label))?;
        let mut pieces = template.split('$');
        let mut sql = pieces.next().unwrap_or_default().to_owned();
        // Each further piece starts with the one digit of its placeholder.
        for piece in pieces {
            let number = piece.get(..1).and_then(|digit| digit.parse::<usize>().ok());
            let Some(argument) = number.and_then(|number| arguments.get(number.checked_sub(1)?)) else {
                return Err(fault!(Internal, "`{}` lacks an argument", kernel.label));
            };
            sql += &self.write(argument)?;
            sql += &piece[1..];
            if sql.len() > MAX_KERNEL_SQL {
                return Err(not_portable("so deep an expression"));
            }
        }
        Ok(arrow_cast_sql(&sql, &kernel.result_type))
    }

    /// Writes an aggregate or a window function, and refuses any other expression. The user's call keeps its DISTINCT,
    /// FILTER and window. It gets the function, the arguments and the RANGE key that the binder has chosen.
    fn write_aggregate(&self, expr: &Expr) -> Result<String> {
        let (Some((name, arguments)), Some(original)) =
            (aggregate_name_and_arguments(expr), self.aggregate_call)
        else {
            return Err(not_portable(expr.variant_name()));
        };
        if name == moving_sum::NAME || !original.within_group.is_empty() {
            return Err(not_portable(name));
        }
        let mut call = ast::Function { name: ObjectName::from(vec![Ident::new(name)]), ..original.clone() };
        if let FunctionArguments::List(list) = &mut call.args
            && !arguments.is_empty()
        {
            list.args = vec![positional_argument(verbatim(self.write_list(arguments)?))];
        }
        if let Some(key) = first_window_key(expr)
            && Some(key) != self.window_key
        {
            *own_window_key(&mut call)? = verbatim(self.write(key)?);
        }
        Ok(call.to_string())
    }
}

/// Returns the first sort key of a planned window function, or `None` for any other expression.
fn first_window_key(call: &Expr) -> Option<&Expr> {
    match call {
        Expr::Alias(alias) => first_window_key(&alias.expr),
        Expr::WindowFunction(call) => call.params.order_by.first().map(|key| &key.expr),
        _ => None,
    }
}

/// Returns the place of the key in a call with a RANGE frame. A named window is refused, since its key stands outside
/// the call.
fn own_window_key(call: &mut ast::Function) -> Result<&mut ast::Expr> {
    if let Some(ast::WindowType::WindowSpec(window)) = &mut call.over
        && let [only] = &mut window.order_by[..]
    {
        return Ok(&mut only.expr);
    }
    Err(fault!(
        Unsupported,
        "on a cluster, a window with `range` and an offset must have one key and no name"
    )
    .with_hint("write the whole window out"))
}

/// Writes a constant so that the cluster reads exactly this value in exactly this type.
fn literal_sql(value: &ScalarValue) -> Result<String> {
    let sql = match value {
        ScalarValue::Null => return Ok("NULL".into()),
        _ if value.is_null() => "NULL".into(),
        // These two are the types that DataFusion gives a bare literal, so they need no cast.
        ScalarValue::Utf8(Some(text)) => return Ok(quote_text(text)),
        ScalarValue::Int64(Some(number)) => return Ok(format!("({number})")),
        ScalarValue::LargeUtf8(Some(text)) | ScalarValue::Utf8View(Some(text)) => quote_text(text),
        ScalarValue::Binary(Some(bytes))
        | ScalarValue::LargeBinary(Some(bytes))
        | ScalarValue::BinaryView(Some(bytes)) => format!("X'{}'", hex::encode(bytes)),
        ScalarValue::Boolean(_) | ScalarValue::Int16(_) | ScalarValue::Int32(_) | ScalarValue::UInt64(_) => {
            value.to_string()
        }
        ScalarValue::Float32(Some(number)) => quote_text(&format!("{number:e}")),
        ScalarValue::Float64(Some(number)) => quote_text(&format!("{number:e}")),
        ScalarValue::Decimal128(..) | ScalarValue::Decimal256(..) => {
            let column = value.to_array().map_err(planning_fault)?;
            quote_text(&rowferry_data::show(&column, 0).unwrap_or_default())
        }
        ScalarValue::Date32(Some(days)) => arrow_cast_sql(&days.to_string(), &DataType::Int32),
        ScalarValue::TimestampMicrosecond(Some(count), _)
        | ScalarValue::TimestampNanosecond(Some(count), _)
        | ScalarValue::Time64Microsecond(Some(count))
        | ScalarValue::Time64Nanosecond(Some(count)) => count.to_string(),
        ScalarValue::IntervalMonthDayNano(Some(span)) => {
            let micros = span.nanoseconds / 1000;
            format!("INTERVAL '{} months {} days {micros} microseconds'", span.months, span.days)
        }
        _ => return Err(not_portable("a constant list")),
    };
    Ok(arrow_cast_sql(&sql, &value.data_type()))
}
