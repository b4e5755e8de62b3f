//! One job's life, the same for `run`, `attach`, Docker and Kubernetes.

mod access;
mod adopt;
mod budget;
mod canary;
mod client;
mod ending;
mod hearing;
mod home;
mod life;
mod lookup;
mod review;
mod seat;
mod services;
mod spec;
mod store;
mod supervisor;
mod survey;

pub use life::Job;
pub use spec::*;
pub use supervisor::{Role, Supervisor};
pub use survey::{is_guarded, job_around, supervisor_of, survey};

/// A number that nothing else on the node has. The lowest few have meanings in the kernel.
fn new_serial() -> u64 {
    u64::from_ne_bytes(crate::sys::random()) | 1 << 62
}

/// Runs system calls that may take a while off the threads that answer jobs.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
