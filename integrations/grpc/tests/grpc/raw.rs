//! A client with no manners: it sends whatever it is given, and reads only when told to.

use std::net::SocketAddr;

use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

pub use proto::*;

mod proto {
    tonic::include_proto!("paceline.v1");
}

pub struct Raw {
    pub channel: Channel,
    pub stub: parameter_server_client::ParameterServerClient<Channel>,
    pub runtime: Runtime,
}

/// A push that stays open until its sender is dropped.
pub type OpenPush = (mpsc::Sender<PushRequest>, JoinHandle<Result<PushResponse, Status>>);

impl Raw {
    pub fn connect(address: SocketAddr) -> Self {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_all().build().unwrap();
        let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
        let channel = runtime.block_on(endpoint.connect()).unwrap();
        let stub = parameter_server_client::ParameterServerClient::new(channel.clone());
        Self { channel, stub, runtime }
    }

    pub fn push(&mut self, messages: Vec<PushRequest>) -> Result<PushResponse, Status> {
        Ok(self.runtime.block_on(self.stub.push(tokio_stream::iter(messages)))?.into_inner())
    }

    pub fn begin_push(&self, first: PushRequest) -> OpenPush {
        let ((sender, receiver), mut stub) = (mpsc::channel(1), self.stub.clone());
        sender.try_send(first).unwrap();
        let call = async move { Ok(stub.push(ReceiverStream::new(receiver)).await?.into_inner()) };
        (sender, self.runtime.spawn(call))
    }
}

pub fn floats(name: &str, len: usize) -> Tensor {
    let (name, shape) = (name.into(), vec![len as u64]);
    Tensor { name, data_type: DataType::F32.into(), shape, frozen: false }
}

/// The first message of a push, with so many `bytes`.
pub fn header(gradients: impl Into<Vec<Tensor>>, bytes: usize) -> PushRequest {
    let header = Some(PushHeader { gradients: gradients.into(), ..<_>::default() });
    PushRequest { header, ..chunk(bytes) }
}

pub fn chunk(bytes: usize) -> PushRequest {
    PushRequest { header: None, data: vec![0x3F; bytes].into() }
}

#[track_caller]
pub fn assert_status<T: std::fmt::Debug>(result: Result<T, Status>, reason: &str, words: &str) {
    let status = result.unwrap_err();
    let given = status.metadata().get("paceline-reason");
    assert!(given.is_some_and(|it| it == reason) && status.message().contains(words), "{status:?}");
}
