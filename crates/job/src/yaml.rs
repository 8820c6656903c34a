//! Reads YAML files, and says where and why one is wrong.

use std::fmt::{self, Display};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use miette::{Diagnostic, GraphicalReportHandler, GraphicalTheme, NamedSource, SourceSpan};
use rowferry_core::{Code, Fault, Result, fault, hide_passwords, suggest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_saphyr::{Error, Location, NonFiniteFloatPolicy, Spanned, UserMessageFormatter};

/// The size limit of any file that rowferry reads whole.
const LARGEST_FILE: u64 = 1 << 20;

/// The result of a check whose error points into the file.
pub(crate) type Checked<T> = Result<T, JobError>;

/// What is wrong in a YAML file, and where. [`JobError::render`] turns it into a message for the user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobError {
    /// The name of the file. It is empty for text that has none.
    pub file: String,
    /// Lines and columns count from 1.
    pub line: u64,
    pub column: u64,
    pub cause: String,
    /// What the user can do about it.
    pub hint: Option<String>,
    /// The bytes of the file that are at fault.
    pub span: Range<usize>,
}

/// What `miette` needs to draw the lines around an error.
#[derive(Debug, thiserror::Error, Diagnostic)]
#[error("")]
struct Excerpt {
    #[source_code]
    text: NamedSource<String>,
    #[label]
    span: SourceSpan,
}

impl JobError {
    pub(crate) fn new(at: Location, cause: impl Into<String>) -> Self {
        Self {
            file: String::new(),
            line: at.line().max(1),
            column: at.column().max(1),
            cause: cause.into(),
            hint: None,
            span: byte_range(at),
        }
    }

    pub(crate) fn from_fault(at: Location, fault: &Fault) -> Self {
        Self { hint: fault.hint.clone(), ..Self::new(at, fault.problem()) }
    }

    pub(crate) fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub(crate) fn in_file(self, file: &str) -> Self {
        Self { file: file.into(), ..self }
    }

    /// Gives "file:line:column: cause; hint", above the lines of `text` that are at fault. Passwords are hidden.
    pub fn render(&self, text: &str) -> Fault {
        let excerpt =
            Excerpt { text: NamedSource::new(&self.file, text.to_owned()), span: self.span.clone().into() };
        let mut drawing = String::new();
        let handler = GraphicalReportHandler::new_themed(GraphicalTheme::none());
        // Without the drawing the message is still complete.
        let _ = handler.render_report(&mut drawing, &excerpt);
        let lines = drawing.lines().skip_while(|line| !line.contains(",-[")).skip(1);
        let details = lines.filter(|line| line.contains(['|', ':'])).map(hide_passwords).collect();
        Fault { details, ..self.to_fault(Code::BadJob) }
    }

    /// Gives the message without any of the file's lines.
    fn to_fault(&self, code: Code) -> Fault {
        let fault = Fault::new(code, hide_passwords(&self.cause));
        let location = format!("{}:{}:{}", self.file, self.line, self.column);
        Fault { hint: self.hint.as_deref().map(hide_passwords), ..fault }.within(hide_passwords(&location))
    }
}

/// Shows the cause and the hint, without the location.
impl Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hint {
            Some(hint) => write!(f, "{}; {hint}", self.cause),
            None => f.write_str(&self.cause),
        }
    }
}

/// Returns the bytes of the file that a value takes up.
pub(crate) fn byte_range(at: Location) -> Range<usize> {
    let number = |value: Option<u64>| value.and_then(|value| usize::try_from(value).ok()).unwrap_or(0);
    let start = number(at.span().byte_offset());
    start..start + number(at.span().byte_len())
}

/// Gives a fault the location of the value that caused it.
pub(crate) fn at<T, U>(value: &Spanned<T>, result: Result<U>) -> Result<U, JobError> {
    result.map_err(|fault| JobError::from_fault(value.referenced, &fault))
}

/// Parses YAML without its guesses about types, so that a word such as `null` or `n` can be a text.
pub(crate) fn parse<T: DeserializeOwned>(text: &str) -> Result<T, JobError> {
    // `null: NULL`, `set: { a: null }` and `cursor: n` mean the word.
    let options = serde_saphyr::options! {
        with_snippet: false,
        null_as_string: true,
        strict_booleans: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
    };
    serde_saphyr::from_str_with_options(text, options)
        .map_err(|error| point_out_no_break_space(explain(&error), text))
}

/// Text that was copied from a web page may have no-break spaces. They are invisible, and YAML takes them for part of
/// a word, so one at an error or just above it is the likely cause.
fn point_out_no_break_space(error: JobError, text: &str) -> JobError {
    for (number, line) in (1..=error.line).zip(text.lines()) {
        if number + 1 >= error.line && line.contains('\u{a0}') {
            let advice = format!("line {number} has a no-break space, so type its spaces again");
            let hint = match &error.hint {
                Some(hint) => format!("{hint}; {advice}"),
                None => advice,
            };
            return error.with_hint(hint);
        }
    }
    error
}

/// Puts an error of the YAML library into words for the file's author.
fn explain(error: &Error) -> JobError {
    let located = |cause: &str| JobError::new(error.location().unwrap_or(Location::UNKNOWN), cause);
    match error.original_error() {
        Error::SerdeUnknownField { field, expected, .. } => {
            located(&format!("unknown key `{field}`")).with_hint(suggest(field, expected))
        }
        Error::SerdeUnknownVariant { variant, expected, .. } => {
            located(&format!("unknown value `{variant}`")).with_hint(suggest(variant, expected))
        }
        Error::SerdeMissingField { field, .. } => {
            located(&format!("the key `{field}` is missing")).with_hint("add it")
        }
        // The library names the Rust type, and every number in these files has an unsigned one.
        Error::InvalidScalar { ty, .. } if ty.starts_with('u') => {
            located("this must be a whole number that is neither negative nor huge")
                .with_hint("write it in digits and without quotes, like `3`")
        }
        Error::InvalidBooleanStrict { .. } => {
            located("this must be `true` or `false`").with_hint("write one of them, without quotes")
        }
        Error::Unexpected { expected, .. } => match *expected {
            "sequence start" => located("this must be a list").with_hint("write it like `[a, b]`"),
            "mapping start" => {
                located("this must be keys with values").with_hint("write them like `key: value`")
            }
            "string scalar" => {
                located("this must be one value").with_hint("put it in quotes if it holds `:`, `{` or `[`")
            }
            other => located(&format!("expected {other} here")),
        },
        other => {
            // The library offers its message only with the location at the end.
            let message = other.render_with_formatter(&UserMessageFormatter);
            located(message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause))
        }
    }
}

/// Reads a job, connections or settings file.
pub fn read_text(path: &Path) -> Result<String> {
    use std::io::Read;
    let mut text = String::new();
    let read =
        std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_string(&mut text));
    match read {
        Ok(size) if size as u64 > LARGEST_FILE => {
            Err(fault!(BadUsage, "{} is larger than 1 MiB", path.display())
                .with_hint("check that it is the right file"))
        }
        Ok(_) => Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text)),
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            Err(fault!(BadUsage, "{} is not UTF-8 text", path.display()).with_hint("save it as UTF-8"))
        }
        Err(error) => {
            Err(Fault::io(format_args!("read {}", path.display()), &error).with_code(Code::BadUsage))
        }
    }
}

/// Reads a YAML file that may hold secrets: an error gives the line's number, never its text.
pub fn read_settings<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse(&read_text(path)?)
        .map_err(|error| error.in_file(&path.display().to_string()).to_fault(Code::BadConfig))
}

/// Reads `90s`, `5m` or `1h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    const TEN_YEARS: Duration = Duration::from_hours(10 * 366 * 24);
    humantime::parse_duration(text).ok().filter(|length| *length <= TEN_YEARS).ok_or_else(|| {
        fault!(BadUsage, "`{text}` is not a length of time up to ten years")
            .with_hint("write it like `30s`, `5m` or `2h`")
    })
}
