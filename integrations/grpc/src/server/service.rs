//! The calls of the protocol.

use std::sync::Arc;
use std::task::Poll;

use paceline::params::DataType;
use paceline::pod::Commit;
use tonic::{Request, Streaming};

use super::blocking::compute;
use super::changes::Changes;
use super::connection::Presence;
use super::download::{Download, Payload};
use super::remote::Attempt;
use super::shared::{Reply, Shared};
use super::upload::Upload;
use super::{keys, model};
use crate::error::{ErrorKind, Result};
use crate::wire::proto::parameter_server_server::ParameterServer;
use crate::wire::proto::*;
use crate::wire::{COMMITS, REVISION};

/// The request's message, and the presence that the gate has left with it.
fn with_presence<T>(mut request: Request<T>) -> (T, Presence) {
    let presence = request.extensions_mut().remove().unwrap_or_default();
    (request.into_inner(), presence)
}

impl Shared {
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
        tokio::task::block_in_place(|| self.model.create(&tensors, data))
    }

    async fn fetch_for(self: &Arc<Self>, request: FetchRequest) -> Result<Download<PullResponse>> {
        let (store, FetchRequest { pull, newer_than, wait_millis, bf16 }) =
            (self.model.store()?, request);
        let is_newer = || Some(Stamp::of(&store.snapshot())) != newer_than;
        let look = || Ok(if is_newer() { Poll::Ready(()) } else { Poll::Pending });
        let _ = self.run.wait(wait_millis, look).await?;
        Download::pull(self, || store.snapshot(), pull.unwrap_or_default(), bf16).await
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
        let Some(receipt) = compute(data.len(), || push.commit())?.receipt() else {
            return keys::refuse_expired(store.snapshot().ledger(), &header).map(|()| None);
        };
        self.issuer.note(keys);
        self.run.wake();
        let (version, grad_norm) = (receipt.version(), receipt.grad_norm());
        Ok(Some(Receipt { version, grad_norm, staleness: receipt.staleness() }))
    }

    async fn take_for(
        self: &Arc<Self>,
        (request, presence): (TakeRequest, Presence),
    ) -> Result<Download<TakeResponse>> {
        let (lease, snapshot) =
            match self.run.take(self.model.store()?, &request, &presence).await? {
                Poll::Ready(Some(taken)) => taken,
                none => {
                    let header = TakeHeader { finished: none.is_ready(), ..<_>::default() };
                    return Ok(Download::empty(header));
                }
            };
        let floats = snapshot.tensors().iter().filter(|it| it.data_type() == DataType::F32);
        let names = floats.filter(|it| it.is_frozen()).map(|it| it.name().into()).collect();
        let (bytes, frozen) = (model::size(&snapshot), Some(TensorNames { names }));
        let (weights, payload) = Payload::select(snapshot, &[], request.since, request.bf16)?;
        let room = if payload.is_large() { Some(self.budget.bytes(bytes).await?) } else { None };
        let header =
            TakeHeader { lease: Some(lease), weights: Some(weights), finished: false, frozen };
        Ok(Download::new(self, header, payload, room))
    }

    async fn commit_from(
        &self,
        (stream, presence): (Streaming<CommitRequest>, Presence),
    ) -> Result<Commit> {
        let store = self.model.store()?;
        let (header, upload) = Upload::open(self, stream).await?;
        let (changes, bytes) = (Changes::of_commit(&header), model::size(&store.snapshot()));
        changes.check(store)?;
        // A retry may have to wait here for the step that its first attempt has begun.
        let remote = self.run.find(header.worker, &presence);
        let mut attempt = self.run.compute(bytes, || Attempt::begin(remote, &header))?;
        let write = |at, offset, piece: &[u8]| attempt.write(at, offset, piece);
        let data =
            upload.receive_diverting(changes.tensors(), header.gradients.len(), write).await?;
        let fill = |lease: &mut _| Changes::fill(&header, &data, lease);
        self.run.compute(bytes, || self.run.commit(attempt, fill))
    }
}

#[tonic::async_trait]
impl ParameterServer for Arc<Shared> {
    type PullStream = Download<PullResponse>;
    type FetchStream = Download<PullResponse>;
    type TakeStream = Download<TakeResponse>;

    async fn initialize(
        &self,
        request: Request<Streaming<InitializeRequest>>,
    ) -> Reply<InitializeResponse> {
        let created = self.initialize_from(request.into_inner()).await;
        self.reply(created.map(|created| InitializeResponse { created }))
    }

    async fn pull(&self, request: Request<PullRequest>) -> Reply<Self::PullStream> {
        let request = FetchRequest { pull: Some(request.into_inner()), ..<_>::default() };
        self.reply(self.fetch_for(request).await)
    }

    async fn fetch(&self, request: Request<FetchRequest>) -> Reply<Self::FetchStream> {
        self.reply(self.fetch_for(request.into_inner()).await)
    }

    async fn push(&self, request: Request<Streaming<PushRequest>>) -> Reply<PushResponse> {
        let receipt = self.push_from(request.into_inner()).await;
        self.reply(receipt.map(|receipt| {
            let outcome = receipt.map_or(PushOutcome::Duplicate, |_| PushOutcome::Applied);
            PushResponse { receipt, outcome: outcome.into() }
        }))
    }

    async fn take(&self, request: Request<TakeRequest>) -> Reply<Self::TakeStream> {
        self.reply(self.take_for(with_presence(request)).await)
    }

    async fn commit(&self, request: Request<Streaming<CommitRequest>>) -> Reply<CommitResponse> {
        self.reply(self.commit_from(with_presence(request)).await.map(|commit| {
            let outcome = COMMITS.into_iter().find(|it| it.0 == commit);
            CommitResponse { outcome: outcome.map_or(CommitOutcome::Redo, |it| it.1).into() }
        }))
    }

    async fn heartbeat(&self, request: Request<HeartbeatRequest>) -> Reply<HeartbeatResponse> {
        let (HeartbeatRequest { worker, revision, wants_keys }, presence) = with_presence(request);
        let (live, revision) = (self.run.heartbeat(worker, &presence), revision.clamp(1, REVISION));
        let ledger = || self.model.store().map(|store| store.snapshot().ledger().clone());
        let keys = wants_keys.then(|| self.issuer.issue(&ledger().unwrap_or_default()));
        self.reply(Ok(HeartbeatResponse { live, revision, keys }))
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
