//! Says in words how a running step gets on, for the command line and the console alike.

use bytesize::ByteSize;

use crate::v1;

impl v1::StepReceipt {
    /// Gives the rate of a step whose rows are crossing a link and the time left, or says that the step has stalled.
    pub fn describe_pace(&self) -> Option<String> {
        if let Some(seconds) = self.stalled_seconds {
            return Some(format!("no progress for {}", rough_time(seconds)));
        }
        let rate = ByteSize(self.bytes_per_second?).display().si();
        Some(format!("{rate}/s, about {} left", rough_time(self.seconds_left?)))
    }
}

fn rough_time(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        _ => format!("{}h {}m", seconds / 3600, seconds % 3600 / 60),
    }
}
