//! Where a coordinator keeps its state and its work tables, and the wait of a standby for them.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rowferry_coordinator::{Candidate, StateStore};
use rowferry_identity::Authority;
use rowferry_job::{Cloud, Place};
use rowferry_types::{Fault, Result, fault};
use rowferry_worktable::WorkStore;

use crate::settings::CoordinatorSettings;

pub(crate) const STATE: &str = "state.db";
pub(crate) const WORK: &str = "work";
pub(crate) const AUTHORITY: &str = "authority.pem";
/// What `rowferry move` adds to the name of what it has moved.
pub(crate) const MOVED: &str = "moved";
const POLL: Duration = Duration::from_millis(500);
/// How long a leader that has just started may take to claim its work store.
const CLAIMING: Duration = Duration::from_secs(5);
/// Longer than a dead leader's lease lasts.
const LAPSING: Duration = Duration::from_secs(20);

pub(crate) struct Stores {
    pub state: StateStore,
    pub work: WorkStore,
    /// The fingerprint of the authority, if the work store has to show whose it is.
    pub authority: Option<String>,
    pub _claim: File,
}

impl Stores {
    pub(crate) fn in_folder(data: &Path) -> Result<Self> {
        let _claim = claim(data)?;
        Ok(Self {
            state: StateStore::File(data.join(STATE)),
            work: WorkStore::in_folder(&data.join(WORK))?,
            authority: None,
            _claim,
        })
    }

    /// With a shared state, it waits until this coordinator leads, and calls `stands_by` if that takes long.
    pub(crate) async fn open(settings: &CoordinatorSettings, stands_by: impl Fn()) -> Result<Self> {
        let data = settings.data()?;
        let _claim = claim(data)?;
        let work = match &settings.work {
            Some(url) => {
                let (store, own) = (own_work(url, data).await?, data.join(WORK));
                if own.exists() && WorkStore::in_folder(&own)?.is_used().await? {
                    return Err(fault!(
                        BadUsage,
                        "{} holds work tables; take them along with `rowferry move --work`",
                        own.display()
                    ));
                }
                store
            }
            None if data.join(WORK).with_added_extension(MOVED).exists() => {
                return Err(fault!(
                    BadUsage,
                    "the work tables of {} have been moved; pass --work",
                    data.display()
                ));
            }
            None => WorkStore::in_folder(&data.join(WORK))?,
        };
        let (file, is_owned) = (data.join(STATE), work.owner().await?.is_some());
        let authority = Authority::open(&data.join(AUTHORITY))?.fingerprint().as_str().to_owned();
        let state = match &settings.state {
            Some(_) if file.exists() => {
                return Err(fault!(
                    BadUsage,
                    "{} holds a state; take it along with `rowferry move --state`",
                    file.display()
                ));
            }
            Some(url) => lead(&candidate(url).await?, &work, &authority, stands_by).await?,
            None if !file.exists() && (is_owned || file.with_added_extension(MOVED).exists()) => {
                return Err(fault!(
                    BadUsage,
                    "the state that goes with these work tables is not in {}; pass --state, or use another --work or --data",
                    data.display()
                ));
            }
            None => StateStore::File(file),
        };
        let is_marked = is_owned || settings.state.is_some() || settings.work.is_some();
        Ok(Self { state, work, authority: is_marked.then_some(authority), _claim })
    }
}

/// What could not take over is refused now, and not on the day that it has to.
async fn lead(
    candidate: &Candidate,
    work: &WorkStore,
    authority: &str,
    stands_by: impl Fn(),
) -> Result<StateStore> {
    let (started, mut is_checked) = (Instant::now(), false);
    loop {
        if let Some(leadership) = candidate.try_lead().await? {
            if is_checked {
                tracing::info!("taking over as the leader");
            }
            return Ok(StateStore::Shared(leadership));
        }
        let owner = if is_checked { None } else { work.owner().await? };
        // Without a shared store, the leader can only be this coordinator's own last process.
        let patience = if owner.is_some() { LAPSING } else { CLAIMING };
        if let Some(owner) = owner.filter(|_| work.is_shared()) {
            owner.check_authority(authority)?;
            tracing::info!("another coordinator leads; standing by");
            stands_by();
            is_checked = true;
        } else if !is_checked && started.elapsed() > patience {
            return Err(fault!(
                BadConfig,
                "another coordinator leads, and has its work tables elsewhere; give both the same --work"
            ));
        }
        tokio::time::sleep(POLL).await;
    }
}

fn place(flag: &str, url: &str) -> Result<Place> {
    let here = std::env::current_dir().map_err(|error| Fault::io("find the current folder", &error))?;
    Place::parse(url, &here).map_err(|fault| fault.within(flag))
}

pub(crate) async fn candidate(url: &str) -> Result<Candidate> {
    let Place::Postgres(url) = place("--state", url)? else {
        return Err(fault!(
            BadUsage,
            "--state must look like postgres://USER@HOST/DATABASE; without it, the state is a file in --data"
        ));
    };
    let session = rowferry_connectors::postgres_client(Path::new("."), &url).await;
    session.map(Candidate::new).map_err(|fault| fault.within("--state"))
}

pub(crate) fn work(url: &str) -> Result<WorkStore> {
    match place("--work", url)? {
        Place::Folder(folder) => WorkStore::in_shared_folder(&folder),
        Place::Bucket(bucket) => {
            let objects = rowferry_connectors::bucket_objects(&bucket).map_err(|fault| {
                let message = fault.message.replace("the connection's `storage`", "`storage`");
                Fault::new(fault.code, message.replace("`storage`", "the URL's parameters")).within("--work")
            })?;
            let scheme = match bucket.cloud {
                Cloud::S3 => "s3",
                Cloud::Google => "gs",
                Cloud::Azure => "az",
            };
            let url = format!("{scheme}://{}", bucket.name);
            Ok(WorkStore::in_bucket(objects, &url, &bucket.prefix, rowferry_connectors::bucket_fault))
        }
        _ => Err(fault!(BadUsage, "--work must look like s3://BUCKET/PREFIX, or be a folder")),
    }
}

/// A coordinator would remove what else it finds there.
pub(crate) async fn own_work(url: &str, data: &Path) -> Result<WorkStore> {
    let real = |path: &Path| {
        path.ancestors().find_map(|part| Some(part.canonicalize().ok()?.join(path.strip_prefix(part).ok()?)))
    };
    if let (Place::Folder(folder), Some(data)) = (place("--work", url)?, real(data))
        && real(&folder).is_some_and(|folder| folder.starts_with(data.join(WORK)))
    {
        return Err(fault!(
            BadUsage,
            "--work names the coordinator's private work folder; name another, or leave the flag out"
        ));
    }
    let store = work(url)?;
    if store.is_used().await? && store.owner().await?.is_none() {
        return Err(fault!(
            BadConfig,
            "--work holds files that are no coordinator's work tables; name a prefix or folder of its own"
        ));
    }
    Ok(store)
}

/// Makes a data folder that only its owner can enter, and keeps other processes out of it.
pub(crate) fn claim(data: &Path) -> Result<File> {
    let failed = |error| Fault::io(format_args!("use the data folder {}", data.display()), &error);
    DirBuilder::new().recursive(true).mode(0o700).create(data).map_err(failed)?;
    let lock = File::create(data.join("lock")).map_err(failed)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(fault!(
            Refused,
            "another rowferry process is using {}; wait for it to end, or stop it",
            data.display()
        )),
        Err(TryLockError::Error(error)) => Err(failed(error)),
    }
}
