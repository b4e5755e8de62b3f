//! The plugin's end of the Node Resource Interface.

mod messages;
pub mod wire;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

pub use messages::{Adjustment, Container, Mount, Pod, Synchronize, Variable};

use self::messages::*;
use self::wire::{Channel, Decoder, Envelope};

const RUN_POD: i32 = 1;
const STOP_POD: i32 = 2;
const REMOVE_POD: i32 = 3;
const CREATE_CONTAINER: i32 = 4;
const START_CONTAINER: i32 = 6;

/// What the runtime tells or asks. It waits two seconds for the answer, and then goes on without it.
pub enum Call {
    /// All of the node's pods and containers. It comes first.
    Synchronize(Synchronize),
    /// The sandbox runs, and has no container yet.
    RunPod(Pod),
    StopPod(Pod),
    /// The last chance to change the container.
    CreateContainer(Pod, Container),
    /// The container's process exists, and has not run its program yet.
    StartContainer(Pod, Container),
}

pub struct Connection {
    socket: UnixStream,
    decoder: Decoder,
    /// The stream of the call that awaits an answer. The runtime makes one call at a time.
    stream: u32,
}

impl Connection {
    pub async fn open(socket: &Path, name: &str) -> Result<Self> {
        let socket = UnixStream::connect(socket).await.with_context(|| {
            format!("cannot reach {}: turn on NRI in containerd's configuration", socket.display())
        })?;
        let mut this = Self { socket, decoder: Decoder::default(), stream: 0 };
        // Plugins are called in the order of their indexes, and the gate should see what others add.
        let payload = Register { name: name.into(), index: "99".into() }.encode_to_vec();
        let (service, method) = ("nri.pkg.api.v1alpha1.Runtime".into(), "RegisterPlugin".into());
        this.send(Channel::Runtime, 1, Request { service, method, payload }).await?;
        Ok(this)
    }

    /// The next call, which must be given its [`Self::answer`].
    pub async fn call(&mut self) -> Result<Call> {
        let mut all = Synchronize::default();
        loop {
            let Request { method, payload, .. } = self.request().await?;
            let subject = |event| Subject::decode(&*payload).map(|found| (event, found.pod, found.container));
            let (event, pod, container) = match method.as_str() {
                "Configure" => {
                    let wanted = [RUN_POD, STOP_POD, REMOVE_POD, CREATE_CONTAINER, START_CONTAINER];
                    self.reply(Configured { events: wanted.iter().map(|event| 1 << (event - 1)).sum() })
                        .await?;
                    continue;
                }
                "Synchronize" => {
                    all.more = false;
                    all.merge(&*payload)?;
                    if !all.more {
                        return Ok(Call::Synchronize(all));
                    }
                    self.reply(Synchronized { more: true }).await?;
                    continue;
                }
                "CreateContainer" => subject(CREATE_CONTAINER)?,
                // The other events come as one call up to containerd 2.2, and then as calls of their own.
                "StateChange" => {
                    StateChange::decode(&*payload).map(|found| (found.event, found.pod, found.container))?
                }
                "RunPodSandbox" => subject(RUN_POD)?,
                "StopPodSandbox" | "RemovePodSandbox" => subject(STOP_POD)?,
                "StartContainer" => subject(START_CONTAINER)?,
                _ => Default::default(),
            };
            match event {
                RUN_POD => return Ok(Call::RunPod(pod)),
                STOP_POD | REMOVE_POD => return Ok(Call::StopPod(pod)),
                CREATE_CONTAINER => return Ok(Call::CreateContainer(pod, container)),
                START_CONTAINER => return Ok(Call::StartContainer(pod, container)),
                _ => self.reply(()).await?,
            }
        }
    }

    /// An error fails what the runtime was doing, and the kubelet shows its text on the pod.
    pub async fn answer(&mut self, answer: Result<Option<Adjustment>>) -> Result<()> {
        const FAILED_PRECONDITION: i32 = 9;
        match answer {
            Ok(adjust) => self.reply(Created { adjust }).await,
            Err(error) => {
                let message = super::one_line(&format!("{error:#}"));
                let status = Some(Status { code: FAILED_PRECONDITION, message });
                self.send(Channel::Plugin, self.stream, Response { status, payload: Vec::new() }).await
            }
        }
    }

    async fn request(&mut self) -> Result<Request> {
        loop {
            match self.decoder.take()? {
                Some(Envelope { channel: Channel::Plugin, stream, body }) => {
                    self.stream = stream;
                    return Ok(Request::decode(body)?);
                }
                Some(Envelope { body, .. }) => {
                    if let Some(status) = Response::decode(body)?.status.filter(|status| status.code != 0) {
                        bail!("the runtime refused the plugin: {}", status.message);
                    }
                }
                None => {
                    self.decoder.input.reserve(16 << 10);
                    let read = self.socket.read_buf(&mut self.decoder.input).await?;
                    ensure!(read > 0, "the runtime closed the connection");
                }
            }
        }
    }

    async fn reply(&mut self, message: impl Message) -> Result<()> {
        let response = Response { status: Some(Status::default()), payload: message.encode_to_vec() };
        self.send(Channel::Plugin, self.stream, response).await
    }

    async fn send(&mut self, channel: Channel, stream: u32, message: impl Message) -> Result<()> {
        let envelope = Envelope { channel, stream, body: message.encode_to_vec().into() };
        Ok(self.socket.write_all(&envelope.encode()).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The calls of runtimes newer than the one that the Kubernetes suite runs.
    #[tokio::test]
    async fn a_list_in_parts_and_events_as_calls_of_their_own_are_understood() {
        let (socket, mut runtime) = UnixStream::pair().unwrap();
        let mut connection = Connection { socket, decoder: Decoder::default(), stream: 0 };
        let pod = |name: &str| Pod { name: name.into(), ..Pod::default() };
        let part = |name, more| Synchronize { pods: vec![pod(name)], containers: Vec::new(), more };
        for (method, payload) in [
            ("Synchronize", part("a", true).encode_to_vec()),
            ("Synchronize", part("b", false).encode_to_vec()),
            ("PostUpdatePodSandbox", Vec::new()),
            ("RunPodSandbox", Subject { pod: pod("c"), ..Subject::default() }.encode_to_vec()),
        ] {
            let body =
                Request { service: String::new(), method: method.into(), payload }.encode_to_vec().into();
            runtime
                .write_all(&Envelope { channel: Channel::Plugin, stream: 1, body }.encode())
                .await
                .unwrap();
        }
        let first = connection.call().await.unwrap();
        assert!(matches!(first, Call::Synchronize(all) if all.pods == [pod("a"), pod("b")]));
        assert!(matches!(connection.call().await.unwrap(), Call::RunPod(found) if found == pod("c")));
    }
}
