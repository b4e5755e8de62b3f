//! The fields of NRI's and ttrpc's messages that evalguard uses, numbered as in their `.proto` files.

use std::collections::BTreeMap;

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct Request {
    #[prost(string, tag = "1")]
    pub service: String,
    #[prost(string, tag = "2")]
    pub method: String,
    #[prost(bytes = "vec", tag = "3")]
    pub payload: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Response {
    #[prost(message, optional, tag = "1")]
    pub status: Option<Status>,
    #[prost(bytes = "vec", tag = "2")]
    pub payload: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Status {
    #[prost(int32, tag = "1")]
    pub code: i32,
    #[prost(string, tag = "2")]
    pub message: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Register {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub index: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Configured {
    /// Bit N-1 subscribes to event N.
    #[prost(int32, tag = "2")]
    pub events: i32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Synchronize {
    #[prost(message, repeated, tag = "1")]
    pub pods: Vec<Pod>,
    #[prost(message, repeated, tag = "2")]
    pub containers: Vec<Container>,
    #[prost(bool, tag = "3")]
    pub more: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Synchronized {
    #[prost(bool, tag = "2")]
    pub more: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct StateChange {
    #[prost(int32, tag = "1")]
    pub event: i32,
    #[prost(message, required, tag = "2")]
    pub pod: Pod,
    #[prost(message, required, tag = "3")]
    pub container: Container,
}

/// The request of each call that is about one pod or container.
#[derive(Clone, PartialEq, Message)]
pub struct Subject {
    #[prost(message, required, tag = "1")]
    pub pod: Pod,
    #[prost(message, required, tag = "2")]
    pub container: Container,
}

/// One sandbox of a pod. A pod that restarts has another, with the same `uid`.
#[derive(Clone, PartialEq, Message)]
pub struct Pod {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(string, tag = "3")]
    pub uid: String,
    #[prost(string, tag = "4")]
    pub namespace: String,
    #[prost(btree_map = "string, string", tag = "5")]
    pub labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "6")]
    pub annotations: BTreeMap<String, String>,
    #[prost(string, tag = "7")]
    pub runtime_handler: String,
    #[prost(message, required, tag = "8")]
    pub linux: LinuxPod,
    #[prost(uint32, tag = "9")]
    pub pid: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct LinuxPod {
    #[prost(string, tag = "3")]
    pub cgroup_parent: String,
}

/// Its variables and arguments are bytes: a Secret's value need not be UTF-8.
#[derive(Clone, PartialEq, Message)]
pub struct Container {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub sandbox: String,
    #[prost(int32, tag = "4")]
    pub state: i32,
    #[prost(bytes = "vec", repeated, tag = "7")]
    pub args: Vec<Vec<u8>>,
    #[prost(bytes = "vec", repeated, tag = "8")]
    pub env: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "9")]
    pub mounts: Vec<Mount>,
}

impl Container {
    pub fn is_running(&self) -> bool {
        const PAUSED: i32 = 2;
        const RUNNING: i32 = 3;
        matches!(self.state, PAUSED | RUNNING)
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub destination: String,
    #[prost(string, tag = "2")]
    pub kind: String,
    #[prost(string, tag = "3")]
    pub source: String,
    #[prost(string, repeated, tag = "4")]
    pub options: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Created {
    #[prost(message, optional, tag = "1")]
    pub adjust: Option<Adjustment>,
}

/// Each mount and variable replaces the container's own of that destination or name.
#[derive(Clone, PartialEq, Message)]
pub struct Adjustment {
    #[prost(message, repeated, tag = "3")]
    pub mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "4")]
    pub env: Vec<Variable>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Variable {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub value: String,
}
