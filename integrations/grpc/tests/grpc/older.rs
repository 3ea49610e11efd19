//! A client against a server of the protocol's first revision, which passes over newer fields.

use paceline::pod::Commit;
use paceline_grpc::Client;
use paceline_grpc::ErrorKind::Invalid;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use crate::assert_refused;
use crate::raw::parameter_server_server::{ParameterServer, ParameterServerServer};
use crate::raw::*;

type Reply<T> = Result<Response<T>, Status>;
type One<T> = tokio_stream::Once<Result<T, Status>>;

/// It leases a batch on the tensors "a", "b" and a frozen one, and accepts any commit.
struct FirstRevision;

#[tonic::async_trait]
impl ParameterServer for FirstRevision {
    type PullStream = One<PullResponse>;
    type FetchStream = One<PullResponse>;
    type TakeStream = One<TakeResponse>;

    async fn heartbeat(&self, _: Request<HeartbeatRequest>) -> Reply<HeartbeatResponse> {
        Ok(Response::new(HeartbeatResponse { live: true, revision: 1, keys: None }))
    }

    async fn take(&self, _: Request<TakeRequest>) -> Reply<Self::TakeStream> {
        let tensors =
            vec![floats("a", 1), floats("b", 1), Tensor { frozen: true, ..floats("c", 1) }];
        let weights =
            Some(PullHeader { stamp: Some(Stamp::default()), tensors, incremental: false });
        let header = Some(TakeHeader { lease: Some(Lease::default()), weights, ..<_>::default() });
        Ok(Response::new(tokio_stream::once(Ok(TakeResponse { header, data: vec![0; 12].into() }))))
    }

    async fn commit(&self, _: Request<Streaming<CommitRequest>>) -> Reply<CommitResponse> {
        Ok(Response::new(CommitResponse { outcome: CommitOutcome::Applied.into() }))
    }

    async fn initialize(
        &self,
        _: Request<Streaming<InitializeRequest>>,
    ) -> Reply<InitializeResponse> {
        Err(Status::unimplemented(""))
    }

    async fn pull(&self, _: Request<PullRequest>) -> Reply<Self::PullStream> {
        Err(Status::unimplemented(""))
    }

    async fn fetch(&self, _: Request<FetchRequest>) -> Reply<Self::FetchStream> {
        Err(Status::unimplemented(""))
    }

    async fn push(&self, _: Request<Streaming<PushRequest>>) -> Reply<PushResponse> {
        Err(Status::unimplemented(""))
    }

    async fn leave(&self, _: Request<LeaveRequest>) -> Reply<LeaveResponse> {
        Err(Status::unimplemented(""))
    }

    async fn stats(&self, _: Request<StatsRequest>) -> Reply<StatsResponse> {
        Err(Status::unimplemented(""))
    }
}

#[test]
fn an_older_server_is_sent_nothing_that_it_would_apply_in_part() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (address, service) =
        (listener.local_addr().unwrap(), ParameterServerServer::new(FirstRevision));
    runtime.spawn(
        tonic::transport::Server::builder()
            .serve_with_incoming(service, TcpIncoming::from(listener)),
    );

    let mut client = Client::builder(address).connect().unwrap();
    let [one, two, three, four] = [(); 4].map(|()| client.take().unwrap().unwrap());
    let (a, both) = ([("a", &[1.0])], [("a", &[1.0]), ("b", &[1.0])]);
    assert_eq!(client.commit(one, a).unwrap(), Commit::Applied);
    assert_eq!(
        client.update(two).gradients(both).figure("loss", 1.0).commit().unwrap(),
        Commit::Applied
    );
    assert_refused(client.update(three).gradients(a).commit(), Invalid, "too old");
    assert_refused(
        client.update(four).gradients(both).assign([("c", &[1.0])]).commit(),
        Invalid,
        "too old",
    );
    assert_refused(client.prepare().increment([("n", 1)]).commit(), Invalid, "too old");
}
