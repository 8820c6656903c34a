//! The list of connectors that one build of rowferry has, and the questions that are put to all of them in turn.
//!
//! The list itself is in `connectors/all`. It also names the connectors that the build leaves out, so that a user who
//! needs one of them learns which Cargo feature to turn on.

use std::collections::BTreeMap;
use std::path::Path;

use arrow::datatypes::Field;
use rowferry_core::{Fault, Result, fault};
use rowferry_data::{ColumnFacts, Tags};
use secrecy::SecretString;

use crate::variables::expand;
use crate::{Address, Capabilities, Connector, Endpoint, OldColumns};

/// The connectors, in the order in which they are asked for an address.
#[derive(Clone, Copy, Default)]
pub struct Registry {
    /// Each connector under the name of its Cargo feature. It is `None` if the build leaves that feature out.
    entries: &'static [(&'static str, Option<&'static dyn Connector>)],
}

impl Registry {
    pub const fn new(entries: &'static [(&'static str, Option<&'static dyn Connector>)]) -> Self {
        Self { entries }
    }

    pub fn connectors(self) -> impl Iterator<Item = &'static dyn Connector> {
        self.entries.iter().filter_map(|(_, connector)| *connector)
    }

    /// Reads a URL or a path, and fills in its variables. Relative paths start in `base`.
    pub fn address(
        self,
        url: &str,
        settings: BTreeMap<String, SecretString>,
        base: &Path,
    ) -> Result<Address> {
        let url = expand(url, base, |name| std::env::var(name).ok())?;
        if let Some((scheme, rest)) = url.split_once("://") {
            return Ok(Address::Url {
                scheme: scheme.into(),
                rest: rest.into(),
                settings,
                base: base.into(),
            });
        }
        // A mistyped URL would otherwise show up, password and all, as a missing folder.
        if url.contains("password=") || (url.contains(':') && url.contains(['@', '='])) {
            return Err(self.unknown_url());
        }
        Ok(Address::Path(base.join(url)))
    }

    /// Finds the connector that takes this address.
    pub fn endpoint(self, address: &Address) -> Result<(&'static dyn Connector, Box<dyn Endpoint>)> {
        for connector in self.connectors() {
            if let Some(endpoint) = connector.endpoint(address)? {
                return Ok((connector, endpoint));
            }
        }
        Err(match address {
            Address::Url { .. } => self.unknown_url(),
            Address::Path(_) => self.naming_left_out(fault!(Unsupported, "no connector reads a path")),
            Address::Command { .. } => {
                self.naming_left_out(fault!(Unsupported, "no connector runs a command"))
            }
        })
    }

    /// The names of the connectors that have a capability, joined for a message.
    pub(crate) fn names_with(self, has: impl Fn(Capabilities) -> bool) -> String {
        let able = self.connectors().filter(|connector| has(connector.capabilities()));
        able.map(Connector::name).collect::<Vec<_>>().join(" and ")
    }

    /// Refuses a text that no connector takes for a position in its log.
    pub fn check_log_position(self, text: &str) -> Result<()> {
        let mut examples = Vec::new();
        for connector in self.connectors() {
            if connector.is_log_position(text) {
                return Ok(());
            }
            if let Some(example) = connector.log_position_example() {
                examples.push(format!("{example} for {}", connector.name()));
            }
        }
        let fault = fault!(BadUsage, "`{text}` is no place in a log");
        Err(self.naming_left_out(fault.with_hint(format!("write it like {}", examples.join(", or ")))))
    }

    /// The fault for a URL that no connector takes. It never shows the URL, which may hold a password.
    fn unknown_url(self) -> Fault {
        let examples: Vec<&str> = self.connectors().filter_map(Connector::url_example).collect();
        let fault = fault!(BadConfig, "the URL is not one that rowferry knows")
            .with_hint(format!("use {}, or a path", examples.join(", ")));
        self.naming_left_out(fault)
    }

    /// Adds to a fault the list of connectors that this build leaves out, if there are any.
    pub fn naming_left_out(self, fault: Fault) -> Fault {
        let left_out = self.entries.iter().filter(|(_, connector)| connector.is_none());
        let features: Vec<String> = left_out.map(|(name, _)| format!("rowferry-connectors/{name}")).collect();
        if features.is_empty() {
            return fault;
        }
        fault.with_detail(format!(
            "this rowferry was built without some connectors; if you need one of them, build it again with its \
             feature: {}",
            features.join(", ")
        ))
    }
}

impl OldColumns for Registry {
    fn missing_facts(&self, field: &Field) -> Result<Option<ColumnFacts>> {
        let Some(engine) = field.engine_without_facts() else { return Ok(None) };
        // Each engine of the first release has the name of its connector's feature.
        match self.entries.iter().find(|(feature, _)| *feature == engine) {
            Some((_, Some(connector))) => Ok(connector.facts_of_old_column(field)),
            Some((_, None)) => Err(self.naming_left_out(fault!(
                Unsupported,
                "column `{}` is from an older rowferry, and only the connector `{engine}` knows its type",
                field.name()
            ))),
            None => Ok(None),
        }
    }
}
