//! A record: one row of cells from delimited text or from a worksheet. It may turn out to be a title, the header,
//! a row of data or a total.

use std::ops::Range;

use rowferry_core::terms::set_option_to;

#[derive(Clone, Default)]
pub(crate) struct Record {
    /// The text of all cells, in one string so that a cell needs no allocation.
    pub buffer: String,
    pub cells: Vec<GridCell>,
    /// The line or row on which the record starts, from 1.
    pub line: u64,
    /// The first cell that has no usable value, which makes this a bad row.
    pub flaw: Option<CellFlaw>,
    /// Whether the workbook declares this row as the totals of a table.
    pub is_total: bool,
}

#[derive(Clone)]
pub(crate) struct GridCell {
    /// Where the cell's text is in its record's buffer.
    pub range: Range<usize>,
    /// Whether the text is meant as it stands, so that it is neither trimmed nor taken for NULL. This is true of a
    /// quoted field, and of a worksheet's stored number.
    pub is_literal: bool,
    pub origin: ValueOrigin,
}

/// Where a cell's value comes from. All cells of a merged area in a worksheet repeat the value of its first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ValueOrigin {
    Own,
    /// The cell is in the first column of a merged area, below its first row.
    Above,
    /// The cell is in a later column of a merged area.
    Left,
}

/// A cell that has no usable value.
#[derive(Clone, Copy)]
pub(crate) struct CellFlaw {
    pub column: usize,
    pub kind: FlawKind,
}

/// Why a cell has no usable value. [`Self::cause`] says what each kind means.
#[derive(Clone, Copy)]
pub(crate) enum FlawKind {
    LineBreak,
    StrayQuote,
    UncalculatedFormula,
    ErrorValue,
    ImpossibleDate,
}

impl FlawKind {
    pub(super) fn cause(self) -> &'static str {
        match self {
            Self::LineBreak => "the cell has a line break",
            Self::StrayQuote => "a quote opens here, and the lines up to the next quote look like rows",
            Self::UncalculatedFormula => "the cell has a formula that was never calculated",
            Self::ErrorValue => "the cell shows an error, such as #N/A",
            Self::ImpossibleDate => "the cell is a date that no calendar has",
        }
    }

    pub(super) fn hint(self) -> String {
        match self {
            Self::LineBreak | Self::StrayQuote => {
                format!("remove the quotes, or {} if it is one cell", set_option_to("multiline", true))
            }
            Self::UncalculatedFormula => {
                "open the workbook in a spreadsheet, recalculate it, and save it".into()
            }
            Self::ErrorValue | Self::ImpossibleDate => "correct it, and save the workbook".into(),
        }
    }
}

impl Record {
    /// Returns a cell's text as people see it, which is what the search for headers and totals judges.
    ///
    /// The text is trimmed, unless it is quoted and has more than spaces. It is empty beyond the last cell, and in
    /// the later columns of a merged area.
    pub(super) fn text(&self, index: usize) -> &str {
        let Some(cell) = self.cells.get(index) else { return "" };
        if cell.origin == ValueOrigin::Left {
            return "";
        }
        let text = &self.buffer[cell.range.clone()];
        if cell.is_literal && !text.trim().is_empty() { text } else { text.trim() }
    }

    /// Returns the [text](Self::text) of each cell.
    pub(crate) fn texts(&self) -> impl Iterator<Item = &str> + Clone {
        (0..self.cells.len()).map(|index| self.text(index))
    }

    pub(super) fn origin(&self, index: usize) -> ValueOrigin {
        self.cells.get(index).map_or(ValueOrigin::Own, |cell| cell.origin)
    }

    /// Whether no cell has a text or a flaw.
    pub(crate) fn is_blank(&self) -> bool {
        self.flaw.is_none() && self.texts().all(str::is_empty)
    }

    /// Counts the cells that have a text.
    pub(super) fn filled_cells(&self) -> usize {
        self.texts().filter(|text| !text.is_empty()).count()
    }

    /// Counts the cells up to the last that has a text.
    pub(crate) fn used_width(&self) -> usize {
        (0..self.cells.len()).rfind(|index| !self.text(*index).is_empty()).map_or(0, |last| last + 1)
    }
}
