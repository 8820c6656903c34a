//! The command `rowferry agents`, which invites, lists, labels, revokes and retires agents, and shows their logs.
//! The names of the JSON's fields are public.

use std::io::Write;

use futures::TryStreamExt;
use indicatif::HumanCount;
use rowferry_core::{AgentName, Labels, Result, fault};
use rowferry_proto::{Client, v1, word};
use serde_json::{Value, json};

use crate::arguments::agents::{Agents, Invite};
use crate::output::{self, Exit, Output, counted, format_time, note, printable};

pub(crate) async fn run(client: &mut Client, command: Agents, output: Output) -> Result<Exit> {
    match command {
        Agents::Invite(arguments) => invite(client, arguments, output).await?,
        Agents::List { invites: false } => list(client, output).await?,
        Agents::List { invites: true } => {
            let invites = client.invites(usize::MAX).await?;
            output.result(&invites.iter().map(invite_json).collect::<Vec<_>>(), invite_table(&invites));
        }
        Agents::Label { name, labels, remove } => {
            let request = v1::LabelAgentRequest { name: name.clone(), set: to_labels(labels)?, remove };
            let labels = client.label_agent(request).await?.labels;
            let described = if labels.is_empty() { "no labels".into() } else { describe_labels(&labels) };
            output.result(
                &json!({ "name": name, "labels": labels }),
                format_args!("agent `{name}` has {described}"),
            );
        }
        Agents::Logs { name, follow } => show_log(client, &name, follow, output).await?,
        Agents::Revoke { name } => {
            client.revoke_agent(v1::RevokeAgentRequest { name: name.clone() }).await?;
            let text = match name.parse::<AgentName>() {
                Ok(_) => format!("agent `{name}` is revoked"),
                Err(_) => {
                    format!("the invites for `{name}` are revoked; agents that have joined with them stay")
                }
            };
            output.result(&json!({ "name": name }), text);
        }
        Agents::Retire { name, force } => {
            let retired = client.retire(v1::RetireAgentRequest { name: name.clone(), force }).await?;
            show_retired(&name, &retired, output);
        }
    }
    Ok(Exit::Success)
}

/// Prints a new invite, with a warning if its user would replace an agent that has joined before.
async fn invite(client: &mut Client, arguments: Invite, output: Output) -> Result<()> {
    let Invite { name, label, uses, expires, replace } = arguments;
    let request = v1::InviteAgentRequest {
        name: name.clone(),
        lifetime: expires.and_then(|lifetime| lifetime.try_into().ok()),
        replace,
        labels: to_labels(label)?,
        uses: uses.unwrap_or_default(),
    };
    let invite = client.invite_agent(request).await?;
    if invite.replaces {
        note(format_args!(
            "warning: agent `{name}` has joined before; whoever uses this invite takes its place and its positions"
        ));
    }
    let json = json!({
        "token": invite.token,
        "expires_at": format_time(invite.expires_at),
        "replaces": invite.replaces,
    });
    output.result(&json, &invite.token);
    Ok(())
}

fn to_labels(pairs: Vec<(String, String)>) -> Result<Labels> {
    let mut labels = Labels::new();
    for (key, value) in pairs {
        if labels.insert(key.clone(), value).is_some() {
            return Err(fault!(BadUsage, "label `{key}` is given twice").with_hint("give it one value"));
        }
    }
    Ok(labels)
}

fn describe_labels(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
}

/// Prints the agents. Only the text also has the invites, since a program takes each entry of the JSON for an agent.
async fn list(client: &mut Client, output: Output) -> Result<()> {
    let agents = client.agents(usize::MAX).await?;
    let header = ["NAME", "STATE", "VERSION", "LAST CONTACT", "CONNECTIONS", "LABELS"];
    let mut text = output::table(&header, agents.iter().map(agent_row));
    if !output.json {
        let invites = client.invites(usize::MAX).await?;
        if !invites.is_empty() {
            text = format!("{text}\n\n{}", invite_table(&invites));
        }
    }
    output.result(&agents.iter().map(agent_json).collect::<Vec<_>>(), text);
    Ok(())
}

fn agent_json(agent: &v1::Agent) -> Value {
    json!({
        "name": agent.name,
        "online": agent.online,
        "version": agent.version,
        "last_contact": format_time(agent.last_contact),
        "connections": agent.connections,
        "certificate_expires_at": format_time(agent.certificate_expires_at),
        "labels": agent.labels,
        "retiring": agent.retiring,
    })
}

fn agent_row(agent: &v1::Agent) -> Vec<String> {
    let state = if agent.retiring {
        "retiring"
    } else if agent.online {
        "online"
    } else {
        "offline"
    };
    let no_contact = if agent.retiring { "-" } else { "never" };
    vec![
        agent.name.clone(),
        state.into(),
        agent.version.clone(),
        format_time(agent.last_contact).unwrap_or_else(|| no_contact.into()),
        agent.connections.join(", "),
        describe_labels(&agent.labels),
    ]
}

fn invite_json(invite: &v1::PendingInvite) -> Value {
    json!({
        "name": invite.name,
        "uses_left": invite.uses_left,
        "expires_at": format_time(invite.expires_at),
        "labels": invite.labels,
    })
}

fn invite_table(invites: &[v1::PendingInvite]) -> String {
    let row = |invite: &v1::PendingInvite| {
        vec![
            invite.name.clone(),
            invite.uses_left.to_string(),
            format_time(invite.expires_at).unwrap_or_default(),
            describe_labels(&invite.labels),
        ]
    };
    output::table(&["INVITED", "USES LEFT", "EXPIRES", "LABELS"], invites.iter().map(row))
}

/// Prints an agent's log. A log that is followed has no end, so its JSON is one object on each line.
async fn show_log(client: &mut Client, name: &str, follow: bool, output: Output) -> Result<()> {
    let mut pieces = client.agent_log(name, follow).await?;
    if output.json && !follow {
        let lines: Vec<v1::LogLine> = pieces.try_concat().await?;
        output.result(&lines.iter().map(line_json).collect::<Vec<_>>(), "");
        return Ok(());
    }
    while let Some(lines) = pieces.try_next().await? {
        for line in &lines {
            let shown = if output.json { line_json(line).to_string() } else { line_text(line) };
            // A reader that has gone away, as `head` does, ends the command, and is not a failure.
            if writeln!(std::io::stdout(), "{shown}").is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}

fn line_json(line: &v1::LogLine) -> Value {
    json!({ "at": format_time(line.at), "level": word(line.level().as_str_name()), "text": line.text })
}

fn line_text(line: &v1::LogLine) -> String {
    let at = format_time(line.at).unwrap_or_default();
    printable(format_args!("{at} {:5} {}", word(line.level().as_str_name()), line.text))
}

/// Prints what each job has lost of a retired agent, and warns of what is left to do.
fn show_retired(name: &str, retired: &v1::RetireAgentResponse, output: Output) {
    let mut jobs = Vec::new();
    let mut rows = Vec::new();
    for v1::RetiredSite { job, positions, dropped_rows, names_agent } in &retired.jobs {
        jobs.push(json!({
            "job": job,
            "positions": positions,
            "dropped_rows": dropped_rows,
            "names_agent": names_agent,
        }));
        rows.push(vec![job.clone(), positions.to_string(), HumanCount(*dropped_rows).to_string()]);
    }
    let dropped_rows: u64 = retired.jobs.iter().map(|site| site.dropped_rows).sum();
    let mut text = format!("agent `{name}` is retired from {}", counted(jobs.len() as u64, "job"));
    if !rows.is_empty() {
        // The columns from index 1 on are numbers, and are aligned right.
        text =
            format!("{text}\n{}", output::table_with_numbers(&["JOB", "POSITIONS", "DROPPED ROWS"], 1, rows));
    }
    let json = json!({ "name": name, "jobs": jobs, "dropped_rows": dropped_rows, "notes": retired.notes });
    output.result(&json, text);
    for warning in &retired.notes {
        note(format_args!("warning: {warning}"));
    }
}
