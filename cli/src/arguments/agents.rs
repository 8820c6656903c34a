//! The arguments of `rowferry agents`. The doc comments are the help texts.

use std::time::Duration;

use clap::{Args, Subcommand};
use rowferry_job::parse_duration;

use super::parse_name_and_value;

#[derive(Subcommand)]
pub(crate) enum Agents {
    /// Print an invite with which one agent can join, or with --uses several
    Invite(Invite),
    /// List the agents, whether they are online, and the invites that can still be used
    List {
        /// List only the invites, which --json otherwise leaves out
        #[arg(long)]
        invites: bool,
    },
    /// Set or remove some of an agent's labels
    Label {
        /// The agent's name
        name: String,
        /// The labels to set, such as region=north
        #[arg(value_name = "KEY=VALUE", value_parser = parse_name_and_value, required_unless_present = "remove")]
        labels: Vec<(String, String)>,
        /// A label to remove; may be repeated
        #[arg(long, value_name = "KEY")]
        remove: Vec<String>,
    },
    /// Show an agent's recent log, which holds neither rows nor secrets
    Logs {
        /// The agent's name
        name: String,
        /// Go on with new lines; --json then prints one object on each line
        #[arg(long, short)]
        follow: bool,
    },
    /// Cut an agent off at once; a new invite lets it join again with its positions
    Revoke {
        /// The agent's name, or the pattern of an invite for many, which voids only that invite
        name: String,
    },
    /// Close a site: remove its positions, slots and backlogs from all jobs, and revoke it; its loaded rows stay
    Retire {
        /// The agent's name
        name: String,
        /// Go on even if rows that it has read are not loaded yet, or a journal's source cannot be reached
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
pub(crate) struct Invite {
    /// What jobs will call the agent, or with --uses a pattern such as 'store-*'
    pub name: String,
    /// A label for whoever joins; may be repeated [default: those of the agent that it replaces]
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_name_and_value)]
    pub label: Vec<(String, String)>,
    /// How many agents may join, each with a new --name that matches the pattern
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub uses: Option<u32>,
    /// How long the invite works [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub expires: Option<Duration>,
    /// Needed if an agent of this name is online; it is cut off when the invite is used
    #[arg(long)]
    pub replace: bool,
}
