//! Reads and writes the lines of a text file, such as CSV or JSONL. This layer deals with compression and with the
//! character encoding, so that the formats see only UTF-8.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};
use memchr::memchr2;
use rowferry_core::terms::in_job_or_copy;
use rowferry_core::{Fault, Result, fault};
use rowferry_data::ConversionError;
use rowferry_job::Options;

use crate::CheckCancelled;
use crate::errors::{unreadable, unwritable};
use crate::limits::{LARGEST_RECORD, too_large};

const BUFFER_BYTES: usize = 1 << 16;

/// Appends text to the file that is being written.
pub(crate) type WriteText<'a> = &'a mut dyn FnMut(&str) -> Result<()>;

/// How a step's options say that text is stored as bytes.
pub(crate) struct TextEncoding {
    encoding: &'static Encoding,
    /// The compression for writing. A reader recognises it by the file's first bytes.
    compression: Option<String>,
}

impl TextEncoding {
    pub(crate) fn new(options: &Options) -> Self {
        Self { encoding: options.encoding(), compression: options.text("compression").map(Into::into) }
    }

    /// Starts to read a file. A byte order mark in it overrides the stated encoding.
    pub(crate) fn open<'a>(&self, file: File, check_cancelled: CheckCancelled<'a>) -> Result<Lines<'a>> {
        let mut bytes = BufReader::with_capacity(BUFFER_BYTES, decompress(file)?);
        let (encoding, bom_length) =
            Encoding::for_bom(bytes.fill_buf().map_err(unreadable)?).unwrap_or((self.encoding, 0));
        bytes.consume(bom_length);
        let input: Box<dyn BufRead> = if encoding == UTF_8 {
            Box::new(bytes)
        } else {
            let decoder = encoding.new_decoder_without_bom_handling();
            let transcoder = Transcoder { input: bytes, decoder, has_ended: false };
            Box::new(BufReader::with_capacity(BUFFER_BYTES, transcoder))
        };
        Ok(Lines { input, encoding, check_cancelled, count: 0 })
    }

    /// Writes a whole file. `fill` supplies the text, through the function that it is given.
    pub(crate) fn write(&self, mut file: File, fill: impl FnOnce(WriteText<'_>) -> Result<()>) -> Result<()> {
        match self.compression.as_deref() {
            Some("gzip") => {
                let mut out = flate2::write::GzEncoder::new(file, flate2::Compression::default());
                self.write_encoded(&mut out, fill)?;
                out.finish().map_err(unwritable)?;
            }
            Some("zstd") => {
                let mut out = zstd::Encoder::new(file, 0).map_err(unwritable)?;
                out.include_checksum(true).map_err(unwritable)?;
                self.write_encoded(&mut out, fill)?;
                out.finish().map_err(unwritable)?;
            }
            _ => self.write_encoded(&mut file, fill)?,
        }
        Ok(())
    }

    /// Runs `fill`, and writes its text to `out` in the stated character encoding.
    fn write_encoded(
        &self,
        out: &mut dyn Write,
        fill: impl FnOnce(WriteText<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut write_text = |text: &str| {
            // The library `encoding_rs` decodes UTF-16, but does not encode it.
            let written = if self.encoding == UTF_16LE {
                out.write_all(&text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
            } else if self.encoding == UTF_16BE {
                out.write_all(&text.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>())
            } else {
                out.write_all(&self.encoding.encode(text).0)
            };
            written.map_err(unwritable)
        };
        // The library's output encoding differs only for UTF-16, which must start with a byte order mark.
        if self.encoding.output_encoding() != self.encoding {
            write_text("\u{feff}")?;
        }
        fill(&mut write_text)
    }

    /// Refuses the first of a column's values that has a character which the encoding lacks. `rows_before` counts the
    /// rows before these, so that the fault can name its row.
    pub(crate) fn check_encodable<'a>(
        &self,
        column: &str,
        values: impl IntoIterator<Item = Option<&'a str>>,
        rows_before: u64,
    ) -> Result<()> {
        // This is true of UTF-8 and UTF-16, which have every character.
        if self.encoding.output_encoding() == UTF_8 {
            return Ok(());
        }
        let reads_back_changed =
            |text: &str| self.encoding.decode_without_bom_handling(&self.encoding.encode(text).0).0 != text;
        let Some(row) = values.into_iter().position(|text| text.is_some_and(reads_back_changed)) else {
            return Ok(());
        };
        let error = ConversionError::new(row, "the text has a character that the encoding lacks");
        Err(error.at(
            column,
            self.encoding.name(),
            rows_before,
            in_job_or_copy("set the option `encoding` to utf-8", "set --to-option encoding=utf-8"),
        ))
    }
}

/// Returns a file's bytes, decompressed if they start with the signature of gzip or zstd. Half a signature counts
/// too, so that a file which is cut short there is reported as damaged, and is not read as text.
fn decompress(file: File) -> Result<Box<dyn Read>> {
    let mut stored = BufReader::with_capacity(BUFFER_BYTES, file);
    Ok(match stored.fill_buf().map_err(unreadable)? {
        [0x1f] | [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(stored)),
        // The last pattern is a skippable frame, with which a zstd file may also start.
        [0x28]
        | [0x28, 0xb5]
        | [0x28, 0xb5, 0x2f]
        | [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(stored).map_err(unreadable)?)
        }
        [b'P', b'K', 3, 4, ..] => {
            return Err(fault!(BadFile, "the file is a workbook or a zip archive").with_hint(
                in_job_or_copy(
                    "set `format` to xlsx, or unpack it",
                    "set --option format=xlsx, or unpack it",
                ),
            ));
        }
        _ => Box::new(stored),
    })
}

/// Reads text in another encoding as UTF-8.
struct Transcoder<R> {
    input: R,
    decoder: Decoder,
    has_ended: bool,
}

impl<R: BufRead> Read for Transcoder<R> {
    /// The caller is a `BufReader`, so `out` is large enough for any character.
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        // One byte stays free for the marker below.
        let room = out.len().saturating_sub(1);
        while !self.has_ended {
            let bytes = self.input.fill_buf()?;
            let is_last = bytes.is_empty();
            let (result, read, written) =
                self.decoder.decode_to_utf8_without_replacement(bytes, &mut out[..room], is_last);
            self.input.consume(read);
            self.has_ended = is_last;
            if let DecoderResult::Malformed(..) = result {
                // No UTF-8 has this byte, so the reader of lines refuses this line later, when it knows the line's
                // number.
                out[written] = 0xff;
                return Ok(written + 1);
            }
            if written > 0 {
                return Ok(written);
            }
        }
        Ok(0)
    }
}

/// Reads a file's lines, which end in LF, CRLF or CR. The caller checks that a line is UTF-8. If it is not, it was
/// not valid in the file's encoding.
pub(crate) struct Lines<'a> {
    input: Box<dyn BufRead>,
    encoding: &'static Encoding,
    check_cancelled: CheckCancelled<'a>,
    /// How many lines have been read, which is the number of the last one.
    pub count: u64,
}

impl Lines<'_> {
    /// Reads UTF-8 text that is in memory, which is too quick to need cancelling.
    pub(crate) fn in_memory(input: impl BufRead + 'static) -> Self {
        Self { input: Box::new(input), encoding: UTF_8, check_cancelled: &|| Ok(()), count: 0 }
    }

    /// Returns the next 64 KiB without consuming them, and whether the file ends within them.
    pub(crate) fn peek(&mut self) -> Result<(Vec<u8>, bool)> {
        let mut start = Vec::new();
        let size =
            self.input.by_ref().take(BUFFER_BYTES as u64).read_to_end(&mut start).map_err(unreadable)?;
        let rest = std::mem::replace(&mut self.input, Box::new(std::io::empty()));
        self.input = Box::new(std::io::Cursor::new(start.clone()).chain(rest));
        Ok((start, size < BUFFER_BYTES))
    }

    /// Appends the next line and its line break to `bytes`. It returns the index in `bytes` at which the line's text
    /// ends, or `None` at the end of the file.
    pub(crate) fn read(&mut self, bytes: &mut Vec<u8>) -> Result<Option<usize>> {
        (self.check_cancelled)()?;
        let start = bytes.len();
        let end = loop {
            let buffer = self.input.fill_buf().map_err(unreadable)?;
            let line_break = memchr2(b'\n', b'\r', buffer);
            let taken = line_break.map_or(buffer.len(), |index| index + 1);
            bytes.extend_from_slice(&buffer[..taken]);
            self.input.consume(taken);
            if bytes.len() > LARGEST_RECORD {
                return Err(too_large(
                    format_args!("the record at line {}", self.count + 1),
                    "check for a quote that never closes, or missing line breaks",
                ));
            }
            if line_break.is_some() {
                break bytes.len() - 1;
            }
            let is_end_of_file = taken == 0;
            if is_end_of_file && bytes.len() == start {
                return Ok(None);
            }
            if is_end_of_file {
                break bytes.len();
            }
        };
        if bytes.get(end) == Some(&b'\r')
            && self.input.fill_buf().map_err(unreadable)?.first() == Some(&b'\n')
        {
            bytes.push(b'\n');
            self.input.consume(1);
        }
        self.count += 1;
        Ok(Some(end))
    }

    /// The fault for a line that is not UTF-8.
    pub(crate) fn wrong_encoding(&self, line: u64) -> Fault {
        fault!(BadFile, "line {line}: the text is not {}", self.encoding.name()).with_hint(in_job_or_copy(
            "set the option `encoding` to the file's, such as windows-1252",
            "give the file's encoding, such as --option encoding=windows-1252",
        ))
    }
}
