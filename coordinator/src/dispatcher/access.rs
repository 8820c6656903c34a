//! Finds out who a client is, and whether its role and its projects permit a call.

use rowferry_core::{Result, fault};
use rowferry_identity::Fingerprint;
use rowferry_proto::v1::{self, Role, job_choice};

use super::view::StateView;

/// What a client has shown to identify itself.
#[derive(Clone)]
pub(crate) enum Credential {
    /// The client has the certificate in admin.yaml, or is in this process.
    Admin,
    /// The client has a token whose secret has this hash.
    Token(Fingerprint),
}

#[derive(Clone)]
pub(crate) struct Caller {
    pub name: String,
    pub role: Role,
    /// The projects to which the caller is limited. An empty list means all.
    pub projects: Vec<String>,
}

impl Caller {
    pub(crate) fn has_project(&self, project: &str) -> bool {
        self.projects.is_empty() || self.projects.iter().any(|permitted| permitted == project)
    }
}

/// What a call is about, which decides the projects that its caller must have.
#[derive(Clone)]
pub(crate) enum Scope {
    /// The call gives only what its caller may see.
    Visible,
    /// The call concerns something of the whole coordinator, which has this name.
    Coordinator(String),
    /// The call concerns something in one project, such as a schema or a connection.
    Project {
        project: String,
        name: String,
    },
    Job(String),
    /// The call brings a job that is not stored. Whoever sends one chooses what it reads, so that takes an admin.
    File(v1::JobFile),
    Run(String),
}

impl From<&Option<v1::JobChoice>> for Scope {
    fn from(choice: &Option<v1::JobChoice>) -> Self {
        match choice.clone().and_then(|choice| choice.job) {
            Some(job_choice::Job::File(file)) => Self::File(file),
            Some(job_choice::Job::Name(name)) => Self::Job(name),
            None => Self::Visible,
        }
    }
}

/// What the audit log calls the subject of a call.
pub(crate) fn audit_subject(view: StateView<'_>, scope: &Scope) -> String {
    match scope {
        Scope::Visible => String::new(),
        Scope::Project { project, name } => format!("{project}/{name}"),
        Scope::Coordinator(name) | Scope::Job(name) | Scope::Run(name) => name.clone(),
        Scope::File(file) => {
            view.catalog.sent(file.clone().into()).checked().map(|job| job.name.clone()).unwrap_or_default()
        }
    }
}

/// Finds the caller's name, role and projects, or refuses a token that is unknown or has expired.
pub(crate) fn identify(view: StateView<'_>, credential: &Credential) -> Result<Caller> {
    let Credential::Token(secret) = credential else {
        return Ok(Caller { name: "admin".into(), role: Role::Admin, projects: Vec::new() });
    };
    let Some(token) = view.store.tokens(Some(secret), view.now())?.pop() else {
        return Err(fault!(AuthFailed, "the token is revoked, expired or another coordinator's")
            .with_hint("ask an admin for a new one"));
    };
    Ok(Caller { role: token.role(), name: token.name, projects: token.projects })
}

/// Refuses a caller that has less than `role`, or that lacks a project which the call concerns.
pub(crate) fn check_permitted(view: StateView<'_>, caller: &Caller, role: Role, scope: &Scope) -> Result<()> {
    let name = &caller.name;
    let role = if matches!(scope, Scope::File(_)) { Role::Admin } else { role };
    if caller.role < role {
        let needed = rowferry_proto::word(role.as_str_name());
        let held = rowferry_proto::word(caller.role.as_str_name());
        return Err(fault!(Denied, "this needs the role {needed}, and token `{name}` has {held}")
            .with_hint("ask an admin"));
    }
    if caller.projects.is_empty() {
        return Ok(());
    }
    let projects = match scope {
        Scope::Visible => Vec::new(),
        Scope::Coordinator(_) => {
            return Err(fault!(Denied, "this concerns all projects, and token `{name}` is limited to some")
                .with_hint("ask an admin"));
        }
        Scope::Project { project, .. } => vec![project.clone()],
        Scope::Job(job) => {
            // The usual message about a missing job would name other projects' jobs.
            let missing =
                || fault!(NotFound, "there is no job `{job}`").with_hint("see `rowferry jobs list`");
            vec![view.store.project(job)?.ok_or_else(missing)?]
        }
        Scope::Run(run) => vec![view.outline(&run.parse()?)?.project],
        Scope::File(file) => {
            // The file concerns both the project that it names and that of a stored job with its name.
            let sent = view.catalog.sent(file.clone().into());
            let job = sent.checked()?;
            view.store.project(&job.name)?.into_iter().chain([job.project.clone()]).collect()
        }
    };
    if let Some(project) = projects.iter().find(|project| !caller.has_project(project)) {
        return Err(fault!(Denied, "this concerns project `{project}`, which token `{name}` does not have")
            .with_hint("ask an admin"));
    }
    Ok(())
}
