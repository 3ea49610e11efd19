//! The calls of the protocol.

use std::sync::Arc;
use std::task::Poll;

use paceline::pod::Commit;
use tonic::{Request, Response, Status, Streaming};

use super::changes::Changes;
use super::download::{self, Download, Payload};
use super::upload::Upload;
use super::{Shared, compute, keys, model};
use crate::error::{ErrorKind, Result};
use crate::wire::proto::parameter_server_server::ParameterServer;
use crate::wire::proto::*;
use crate::wire::{COMMITS, REVISION};

type Reply<T> = Result<Response<T>, Status>;

impl Shared {
    fn reply<T>(&self, result: Result<T>) -> Reply<T> {
        result.map(Response::new).map_err(|error| self.refuse(error))
    }

    async fn initialize_from(&self, stream: Streaming<InitializeRequest>) -> Result<bool> {
        let (InitializeHeader { tensors }, upload) = Upload::open(self, stream).await?;
        if let Ok(store) = self.model.store() {
            return model::require_same(store, &tensors).map(|()| false);
        } else if tensors.is_empty() {
            return Err(ErrorKind::Invalid.because("the model has no tensors"));
        }
        tensors.iter().try_for_each(|tensor| tensor.stored_type().map(drop))?;
        let data = upload.receive(&tensors).await?;
        // The host's closure may write a checkpoint, however small the model.
        tokio::task::block_in_place(|| self.model.create(&tensors, &data))
    }

    async fn pull_for(self: &Arc<Self>, request: PullRequest) -> Result<Download<PullResponse>> {
        let store = self.model.store()?;
        let select = || Payload::select(store.snapshot(), &request.names, request.since);
        let (header, payload) = select()?;
        if !payload.is_large() {
            return Ok(Download::new(self, header, payload, None));
        }
        // No version is held while waiting for room, and the one that is sent is the newest.
        drop(payload);
        let bytes = download::size(&store.snapshot());
        let room = self.budget.bytes(bytes).await?;
        let (header, payload) = select()?;
        Ok(Download::new(self, header, payload, Some(room)))
    }

    async fn push_from(&self, stream: Streaming<PushRequest>) -> Result<Option<Receipt>> {
        let store = self.model.store()?;
        let (header, upload) = Upload::open(self, stream).await?;
        let (PushHeader { keys, floors, .. }, changes) = (&header, Changes::of_push(&header));
        keys::require_room(store.snapshot().ledger(), &header)?;
        keys::refuse_reserved(store.snapshot().ledger(), self.run.pod(), &header)?;
        changes.check(store)?;
        let data = upload.receive(changes.tensors()).await?;

        let mut push = changes
            .add_to(store.prepare(), &data)
            .scale(header.scale.unwrap_or(1.0))
            .keys(keys.iter().map(|key| (key.source, key.number)));
        push = floors.iter().fold(push, |push, floor| push.raise_floor(floor.source, floor.number));
        if let Some(stamp) = header.computed_on {
            // A push that was applied and saved before a restart is a duplicate after it. Within an
            // incarnation keys stay done, so under the newest stamp it still cannot apply.
            let newest = store.snapshot();
            let done = keys::are_done(newest.ledger(), &header);
            let Stamp { incarnation, version } = if done { Stamp::of(&newest) } else { stamp };
            push = push.computed_at(incarnation, version);
        }
        if let Some(versions) = header.max_staleness {
            push = push.max_staleness(versions);
        }
        Ok(compute(data.len(), || push.commit())?.receipt().map(|receipt| Receipt {
            version: receipt.version(),
            grad_norm: receipt.grad_norm(),
            staleness: receipt.staleness(),
        }))
    }

    async fn take_for(self: &Arc<Self>, request: TakeRequest) -> Result<Download<TakeResponse>> {
        let (lease, snapshot) = match self.run.take(self.model.store()?, &request).await? {
            Poll::Ready(Some(taken)) => taken,
            none => {
                let header = TakeHeader { finished: none.is_ready(), ..<_>::default() };
                return Ok(Download::empty(header));
            }
        };
        let bytes = download::size(&snapshot);
        let (weights, payload) = Payload::select(snapshot, &[], request.since)?;
        let room = if payload.is_large() { Some(self.budget.bytes(bytes).await?) } else { None };
        let header = TakeHeader { lease: Some(lease), weights: Some(weights), finished: false };
        Ok(Download::new(self, header, payload, room))
    }

    async fn commit_from(&self, stream: Streaming<CommitRequest>) -> Result<Commit> {
        let store = self.model.store()?;
        let (header, upload) = Upload::open(self, stream).await?;
        let changes = Changes::of_commit(&header);
        changes.check(store)?;
        let data = upload.receive(changes.tensors()).await?;
        self.run.compute(download::size(&store.snapshot()), || {
            self.run.commit(&header, |lease| Changes::fill(&header, &data, lease))
        })
    }
}

#[tonic::async_trait]
impl ParameterServer for Arc<Shared> {
    type PullStream = Download<PullResponse>;
    type TakeStream = Download<TakeResponse>;

    async fn initialize(
        &self,
        request: Request<Streaming<InitializeRequest>>,
    ) -> Reply<InitializeResponse> {
        let created = self.initialize_from(request.into_inner()).await;
        self.reply(created.map(|created| InitializeResponse { created }))
    }

    async fn pull(&self, request: Request<PullRequest>) -> Reply<Self::PullStream> {
        self.reply(self.pull_for(request.into_inner()).await)
    }

    async fn push(&self, request: Request<Streaming<PushRequest>>) -> Reply<PushResponse> {
        let receipt = self.push_from(request.into_inner()).await;
        self.reply(receipt.map(|receipt| {
            let outcome = receipt.map_or(PushOutcome::Duplicate, |_| PushOutcome::Applied);
            PushResponse { receipt, outcome: outcome.into() }
        }))
    }

    async fn take(&self, request: Request<TakeRequest>) -> Reply<Self::TakeStream> {
        self.reply(self.take_for(request.into_inner()).await)
    }

    async fn commit(&self, request: Request<Streaming<CommitRequest>>) -> Reply<CommitResponse> {
        self.reply(self.commit_from(request.into_inner()).await.map(|commit| {
            let outcome = COMMITS.into_iter().find(|it| it.0 == commit);
            CommitResponse { outcome: outcome.map_or(CommitOutcome::Redo, |it| it.1).into() }
        }))
    }

    async fn heartbeat(&self, request: Request<HeartbeatRequest>) -> Reply<HeartbeatResponse> {
        let HeartbeatRequest { worker, revision } = request.into_inner();
        let (live, revision) = (self.run.heartbeat(worker), revision.clamp(1, REVISION));
        self.reply(Ok(HeartbeatResponse { live, revision }))
    }

    async fn leave(&self, request: Request<LeaveRequest>) -> Reply<LeaveResponse> {
        // A worker that leaves pushes what it has accumulated.
        tokio::task::block_in_place(|| self.run.leave(request.get_ref().worker));
        self.reply(Ok(LeaveResponse {}))
    }

    async fn stats(&self, _: Request<StatsRequest>) -> Reply<StatsResponse> {
        self.reply(Ok(Shared::stats(self)))
    }
}
