//! The pages about agents: their list, one agent, a look into its connections, and the forms that invite and revoke. An
//! invite is the token with which an agent joins.

use axum::Extension;
use axum::extract::Path;
use axum::response::Redirect;
use maud::{Markup, html};
use rowferry_core::{Labels, fault};
use rowferry_job::{DEFAULT_PROJECT, Format};
use rowferry_proto::v1;
use rowferry_proto::v1::browse_connection_request::Described;

use crate::page::{Answer, Page, Section};
use crate::paging::{PAGE_SIZE, matches_search, paginate};
use crate::visitor::{Visitor, with_query};
use crate::widgets::{
    agent_link, badge, columns_table, exact_time, facts, heading, placeholder, problem, relative_time, table,
    text,
};

fn agent_state(agent: &v1::Agent) -> &'static str {
    if agent.retiring {
        "retiring"
    } else if agent.online {
        "online"
    } else {
        "offline"
    }
}

fn describe_labels(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
}

/// Lists the first page of the invites that can still be used.
fn invite_list(invites: &[v1::PendingInvite]) -> Markup {
    let rows = html! { @for invite in invites.iter().take(PAGE_SIZE) { tr {
        td { (invite.name) }
        td.figure { (invite.uses_left) }
        td { (relative_time(invite.expires_at)) }
        td.list { (describe_labels(&invite.labels)) }
    } } };
    html! { @if !invites.is_empty() {
        h2 { "Invites" }
        (table("Invites", &["Invited", "#Uses left", "Expires", "Labels"], rows))
        @if invites.len() > PAGE_SIZE { p.quiet { "Further invites, which a search finds: " (invites.len() - PAGE_SIZE) } }
    } }
}

/// Lists an agent's connections. They are links if the visitor could look into them now.
fn connection_list(visitor: &Visitor, agent: &v1::Agent) -> Markup {
    let path = format!("/agents/{}/browse", agent.name);
    html! {
        @for (index, name) in agent.connections.iter().enumerate() {
            @if index > 0 { ", " }
            @if visitor.may_operate() && agent.online {
                a href=(with_query(&path, [("connection", name.as_str())])) { (name) }
            } @else { (name) }
        }
    }
}

/// Shows the agents and the invites that match the search in the field `q`.
pub(crate) async fn list(Extension(visitor): Extension<Visitor>) -> Answer {
    let search = visitor.field("q");
    let mut agents = visitor.client().agents(usize::MAX).await?;
    agents.retain(|agent| {
        matches_search(
            search,
            &[
                &agent.name,
                agent_state(agent),
                &agent.version,
                &agent.connections.join(" "),
                &describe_labels(&agent.labels),
            ],
        )
    });
    let mut invites = visitor.client().invites(usize::MAX).await?;
    invites.retain(|invite| matches_search(search, &[&invite.name, &describe_labels(&invite.labels)]));
    let (shown, pager) = paginate(&visitor, &agents);
    let headings =
        ["Agent", "State", "Version", "Last contact", "Certificate expires", "Connections", "Labels"];
    let rows = html! { @for agent in shown { tr {
        td { (agent_link(&agent.name)) }
        td { (badge(agent_state(agent))) }
        td { (agent.version) }
        td { (relative_time(agent.last_contact)) }
        td { @if agent.certificate_expires_at.is_some() { (relative_time(agent.certificate_expires_at)) } }
        td.list { (connection_list(&visitor, agent)) }
        td.list { (describe_labels(&agent.labels)) }
    } } };
    let invite_form = html! {
        @if visitor.may_manage_agents() {
            (visitor.form("/agents", html! {
                label { "New agent's name" input name="name" required; }
                button.main { "Invite" }
            }))
        }
    };
    let body = html! {
        (heading(html! {}, text("Agents"), invite_form))
        form.row role="search" {
            label { "Name, state, version, connection or label" input type="search" name="q" value=(search); }
            button { "Search" }
        }
        #agents.live {
            @if shown.is_empty() { (placeholder("No agent matches.")) } @else {
                (table("Agents", &headings, rows))
                (pager)
            }
            (invite_list(&invites))
        }
    };
    Ok(Page::new("Agents", Section::Agents, body).refreshed_every(10))
}

/// Shows one agent.
pub(crate) async fn show(Extension(visitor): Extension<Visitor>, Path(name): Path<String>) -> Answer {
    let agents = visitor.client().agents(usize::MAX).await?;
    let agent = agents.iter().find(|agent| agent.name == name).ok_or_else(|| {
        fault!(NotFound, "there is no agent `{name}`").with_hint("it has not joined yet, or was revoked")
    })?;
    let title = html! { (name) " " (badge(agent_state(agent))) };
    let body = html! {
        (heading(html! { a href="/agents" { "Agents" } }, title, html! {}))
        (facts([
            ("Version", text(&agent.version)),
            ("Last contact", relative_time(agent.last_contact)),
            ("Certificate expires", text(exact_time(agent.certificate_expires_at))),
            ("Connections", connection_list(&visitor, agent)),
            ("Labels", text(describe_labels(&agent.labels))),
        ]))
        @if visitor.may_manage_agents() && name != "local" { details {
            summary { "Revoke this agent" }
            p { "It is cut off at once, and needs a new invite to come back. Its positions stay." }
            (visitor.form(&format!("/agents/{name}/revoke"), html! { button.danger { "Revoke " (name) } }))
        } }
    };
    Ok(Page::new(name, Section::Agents, body))
}

/// Shows the tables or files of a connection, or the columns of the one that the field `name` chooses.
pub(crate) async fn browse(Extension(visitor): Extension<Visitor>, Path(agent): Path<String>) -> Answer {
    let connection = visitor.field("connection");
    let name = visitor.field("name");
    let chosen_project = visitor.fields.get("project").or(visitor.caller.projects.first());
    let project = chosen_project.map_or(DEFAULT_PROJECT, String::as_str);
    let described = if name.is_empty() {
        None
    } else if Format::from_file_name(name).is_some() {
        Some(Described::File(name.into()))
    } else {
        Some(Described::Table(name.into()))
    };
    let request = v1::BrowseConnectionRequest {
        agent: agent.clone(),
        connection: connection.into(),
        project: project.into(),
        described,
        try_write: false,
    };
    let content = match visitor.client().browse_connection(request).await {
        Err(fault) => problem(&fault.to_string()),
        Ok(response) if name.is_empty() => table_list(&visitor, &response.names),
        Ok(response) => columns_table(&response.columns),
    };

    let title = if name.is_empty() { connection } else { name };
    let breadcrumbs = html! {
        a href="/agents" { "Agents" } " / " (agent_link(&agent))
        @if !name.is_empty() { " / " a href=(visitor.link_with(&[("name", "")])) { (connection) } }
    };
    let project_form = html! { form {
        input type="hidden" name="connection" value=(connection);
        label { "As seen by project" input name="project" value=(project); }
        button { "Show" }
    } };
    let body = html! { (heading(breadcrumbs, text(title), project_form)) (content) };
    Ok(Page::new(title, Section::Agents, body))
}

/// Lists a connection's tables or files, each with a link to its columns.
fn table_list(visitor: &Visitor, names: &[String]) -> Markup {
    if names.is_empty() {
        return placeholder("The connection works, and has no tables or files.");
    }
    let (shown, pager) = paginate(visitor, names);
    let rows = html! {
        @for name in shown { tr { td { a href=(visitor.link_with(&[("name", name)])) { (name) } } } }
    };
    html! { (table("Tables", &["Table or file"], rows)) (pager) }
}

/// Makes an invite for a new agent, and shows the command with which it joins.
pub(crate) async fn invite(Extension(visitor): Extension<Visitor>) -> Answer {
    let name = visitor.field("name").trim();
    let request = v1::InviteAgentRequest { name: name.into(), ..Default::default() };
    let invite = visitor.client().invite_agent(request).await?;
    let body = html! {
        (heading(html! { a href="/agents" { "Agents" } }, html! { "Invite for " (name) }, html! {}))
        @if invite.replaces {
            p {
                strong { "This agent has joined before." }
                " Whoever uses the invite takes its place and its positions."
            }
        }
        p {
            "Run this on the agent's host. It works once, until " (exact_time(invite.expires_at))
            ", and is not shown again."
        }
        pre.secret tabindex="0" { "ROWFERRY_JOIN=" (invite.token) " rowferry agent --data /var/lib/rowferry-agent" }
    };
    Ok(Page::new("Invite", Section::Agents, body))
}

/// Revokes an agent, so that it can no longer connect, and redirects to the list of agents.
pub(crate) async fn revoke(
    Extension(visitor): Extension<Visitor>,
    Path(name): Path<String>,
) -> Answer<Redirect> {
    visitor.client().revoke_agent(v1::RevokeAgentRequest { name }).await?;
    Ok(Redirect::to("/agents"))
}
