//! Converts faults to and from gRPC statuses and error messages, so that a fault keeps its code across a call.
//!
//! A *fault* is rowferry's own error, with a code, a context, a cause and a hint.

use std::error::Error;

use prost::Message;
use rowferry_core::{Code, Fault, ResetAdvice, SiteBlame, fault, root_cause};
use tonic::Status;
use tonic::metadata::MetadataValue;

use crate::v1;

/// This key in a status's metadata holds the name of the fault's [`Code`].
const CODE_KEY: &str = "rowferry-code";
/// This key holds an encoded [`v1::ResetAdvice`], which says what `rowferry reset` would mend the error.
const RESET_KEY: &str = "rowferry-reset-bin";

/// Makes the status for a failed call. It has the nearest gRPC code for other clients, and our own in its metadata.
pub fn to_status(fault: Fault) -> Status {
    use tonic::Code as Grpc;
    let grpc = match fault.code {
        Code::BadUsage | Code::BadJob | Code::BadConfig | Code::BadSql | Code::BadValue | Code::BadFile => {
            Grpc::InvalidArgument
        }
        Code::NotFound => Grpc::NotFound,
        Code::AuthFailed => Grpc::Unauthenticated,
        Code::Denied => Grpc::PermissionDenied,
        Code::Refused | Code::SchemaMismatch | Code::LedgerMismatch => Grpc::FailedPrecondition,
        Code::Unsupported => Grpc::Unimplemented,
        Code::LimitExceeded => Grpc::ResourceExhausted,
        Code::Corrupt => Grpc::DataLoss,
        Code::Timeout => Grpc::DeadlineExceeded,
        Code::Cancelled => Grpc::Cancelled,
        Code::Unreachable | Code::AgentOffline => Grpc::Unavailable,
        Code::Conflict | Code::Interrupted => Grpc::Aborted,
        Code::Storage | Code::Internal | Code::CommitUnknown => Grpc::Internal,
    };
    let code = MetadataValue::from_static(fault.code.name());
    let v1::Error { message, reset, .. } = fault.into();
    let mut status = Status::new(grpc, message);
    status.metadata_mut().insert(CODE_KEY, code);
    if let Some(advice) = reset {
        status.metadata_mut().insert_bin(RESET_KEY, MetadataValue::from_bytes(&advice.encode_to_vec()));
    }
    status
}

/// Recovers the fault from a status. A status without rowferry's code came from the transport.
pub fn from_status(status: Status) -> Fault {
    if let Some(code) = status.metadata().get(CODE_KEY).and_then(|code| code.to_str().ok()) {
        let advice = status.metadata().get_bin(RESET_KEY).and_then(|value| value.to_bytes().ok());
        let reset = advice.and_then(|bytes| v1::ResetAdvice::decode(bytes).ok());
        return v1::Error {
            code: code.into(),
            message: status.message().into(),
            reset,
            ..Default::default()
        }
        .into();
    }
    match status.code() {
        tonic::Code::Unimplemented => {
            fault!(Unsupported, "the coordinator lacks this method").with_hint("upgrade it")
        }
        tonic::Code::OutOfRange => fault!(LimitExceeded, "{}", status.message()),
        _ => {
            let cause = status.source().map_or_else(|| status.message().to_owned(), root_cause);
            // rustls adds a link to its manual, and offers no message without it.
            let cause = cause.split_once(" without sending TLS").map_or(&*cause, |(cause, _)| cause);
            fault!(Unreachable, "lost the link to the coordinator: {cause}")
                .with_hint("check that it is running")
        }
    }
}

impl From<Fault> for v1::Error {
    fn from(fault: Fault) -> Self {
        let message = fault.to_string();
        let parts = v1::ErrorParts {
            context: fault.context.into(),
            cause: fault.cause,
            hint: fault.hint,
            details: fault.details.into(),
        };
        let reset = fault.reset.map(|advice| {
            let ResetAdvice { table, lost_history, command } = *advice;
            v1::ResetAdvice { table, lost_history, command }
        });
        let mut error =
            Self { code: fault.code.name().into(), message, reset, parts: Some(parts), ..Self::default() };
        error.batch_is_absent = fault.is_batch_absent;
        match fault.sites.map(|blame| *blame) {
            Some(SiteBlame::Agents(agents)) => error.blamed_agents = agents,
            Some(SiteBlame::NeedsAll) => error.needs_all_sites = true,
            Some(SiteBlame::Target) => error.blames_target = true,
            None => {}
        }
        error
    }
}

impl From<v1::Error> for Fault {
    fn from(error: v1::Error) -> Self {
        let mut fault = Self::new(Code::from_name(&error.code), error.message);
        if let Some(parts) = error.parts {
            fault.context = parts.context.into();
            fault.cause = parts.cause;
            fault.hint = parts.hint;
            fault.details = parts.details.into();
        }
        fault.reset = error.reset.map(|v1::ResetAdvice { table, lost_history, command }| {
            Box::new(ResetAdvice { table, lost_history, command })
        });
        fault.is_batch_absent = error.batch_is_absent;
        if error.needs_all_sites {
            fault = fault.blaming_sites(SiteBlame::NeedsAll);
        } else if error.blames_target {
            fault = fault.blaming_target();
        } else if !error.blamed_agents.is_empty() {
            fault = fault.blaming_sites(SiteBlame::Agents(error.blamed_agents));
        }
        fault
    }
}
