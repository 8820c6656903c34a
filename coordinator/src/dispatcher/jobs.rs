//! Stored jobs as clients see, pause and delete them.

use rowferry_job::{Job, Step};
use rowferry_proto::v1;
use rowferry_types::{Result, fault};

use super::Dispatcher;
use crate::receipt;
use crate::time::Timestamp;

impl Dispatcher {
    pub(crate) fn jobs(&self, after: &str, size: usize) -> Result<v1::ListJobsResponse> {
        let mut names = self.store.job_names()?;
        names.retain(|name| name.as_str() > after);
        let next_page_token = if names.len() > size { names[size - 1].clone() } else { String::new() };
        let jobs = names.iter().take(size).map(|name| Ok(self.job(name)?.job.unwrap_or_default()));
        Ok(v1::ListJobsResponse { jobs: jobs.collect::<Result<_>>()?, next_page_token })
    }

    pub(crate) fn job(&self, name: &str) -> Result<v1::GetJobResponse> {
        let (version, definition) = self.definition(name, None)?;
        let Job { name, description, owner, administrator, schedule, .. } = definition.check()?;
        let timer = self.timer(&name);
        let job = v1::Job {
            version,
            description,
            owner,
            administrator,
            schedule: schedule.map(|schedule| schedule.to_string()).unwrap_or_default(),
            paused: self.store.schedule(&name)?.0,
            next_runs: timer.iter().flat_map(|timer| timer.next_runs()).map(Into::into).collect(),
            last_run: self.store.latest_run(&name)?.map(|run| receipt::outline(&run, Timestamp::now())),
            error: timer.and_then(|timer| timer.refusal.clone()).map(Into::into),
            name,
        };
        Ok(v1::GetJobResponse { job: Some(job), file: Some(definition.into()) })
    }

    /// The times that pass during a pause are not made up for.
    pub(crate) fn pause(&mut self, name: &str, paused: bool) -> Result<Option<v1::Job>> {
        self.definition(name, None)?;
        if self.store.schedule(name)?.0 != paused {
            self.store.save_schedule(name, paused, None)?;
            self.wind(name, true)?;
            tracing::info!(job = name, "job is {}", if paused { "paused" } else { "resumed" });
        }
        Ok(self.job(name)?.job)
    }

    /// Returns the job's journals.
    pub(crate) fn check_delete(&self, job: &Job, force: bool) -> Result<Vec<Step>> {
        self.settled(&job.name)?;
        let backlog = self.store.backlog(&job.name)?;
        match backlog.iter().flat_map(|queued| queued.tables.values()).map(|table| table.rows).sum::<u64>() {
            rows @ 1.. if !force => Err(fault!(
                Refused,
                "{rows} rows wait in the job's backlog; run it to load them, or give them up with --force"
            )),
            _ => self.journals(job),
        }
    }

    pub(crate) fn delete(&mut self, name: &str) -> Result<()> {
        let latest = self.settled(name)?;
        self.store.delete_job(name, latest.as_ref())?;
        self.timers.iter_mut().for_each(|timers| drop(timers.remove(name)));
        tracing::info!(job = name, "job is deleted");
        self.run_ended.notify_one();
        Ok(())
    }
}
