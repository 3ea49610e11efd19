//! The calls of an operator.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use paceline::optim::Clip;
use paceline::params::{DataType, ParamGroup, Snapshot, Store, TensorInfo};
use tokio::task::block_in_place;
use tonic::Request;

use super::blocking::lock;
use super::configure::configure;
use super::download::Download;
use super::operations::Occasion;
use super::shared::{Reply, Shared};
use crate::error::{ErrorKind, Result};
use crate::wire::proto::steering_server::Steering;
use crate::wire::proto::*;

/// The longest that a stop waits for workers which are still alive, and how often it looks.
const LONGEST_DRAIN: Duration = Duration::from_secs(600);
const NAP: Duration = Duration::from_millis(10);

impl Shared {
    fn describe(&self) -> StatusResponse {
        let pod = self.run.pod();
        let status = StatusResponse {
            stats: Some(self.stats()),
            epoch: pod.map_or(0, |pod| pod.epoch()),
            stopped: self.run.is_stopping(),
            error: pod.and_then(|pod| pod.check().err()).map(|error| error.to_string()),
            ..<_>::default()
        };
        let Ok(store) = self.model.store() else { return status };
        let snapshot = store.snapshot();
        let floats = snapshot.tensors().iter().filter(|it| it.data_type() == DataType::F32);
        StatusResponse {
            groups: store.groups().iter().map(|it| describe_group(store, &snapshot, it)).collect(),
            frozen: floats.filter(|it| it.is_frozen()).map(|it| it.name().into()).collect(),
            clip: match store.clip() {
                None => "none".into(),
                Some(Clip::GlobalNorm(most)) => format!("joint norm of {most}"),
                Some(Clip::Value(most)) => format!("values within {most}"),
                Some(other) => format!("{other:?}"),
            },
            schedule: format!("{:?}", store.schedule()),
            ..status
        }
    }

    fn save_now(&self, occasion: Occasion) -> Result<Option<PathBuf>> {
        self.operations.save(self.model.store()?, self.run.pod(), occasion)
    }

    /// Any number may run at once, and one of them saves.
    async fn drain_and_save(self: Arc<Self>) -> Result<Option<PathBuf>> {
        self.run.stop();
        let drained = async {
            while self.run.has_live_workers() {
                tokio::time::sleep(NAP).await;
            }
        };
        let _ = tokio::time::timeout(LONGEST_DRAIN, drained).await;
        let save = || self.model.store().map_or(Ok(None), |_| self.save_now(Occasion::Stop));
        block_in_place(|| self.operations.stopped.get_or_init(save).clone())
    }

    async fn export_for(self: &Arc<Self>, averaged: bool) -> Result<Download<PullResponse>> {
        let store = self.model.store()?;
        if averaged && store.groups().iter().all(|it| it.optimizer().average_decay().is_none()) {
            return Err(ErrorKind::Invalid.because("the server keeps no averages of the weights"));
        }
        let newest = || if averaged { store.snapshot().averaged() } else { store.snapshot() };
        Download::pull(self, newest, PullRequest::default(), false).await
    }
}

fn describe_group(store: &Store, snapshot: &Snapshot, group: &ParamGroup) -> GroupStatus {
    let tensors = group.tensors().into_iter().filter_map(|id| snapshot.info(id).ok());
    let trained: Vec<&TensorInfo> = tensors.filter(|it| !it.is_frozen()).collect();
    let next_rate = trained.first().and_then(|it| store.effective_learning_rate(it.id()).ok());
    let optimizer = group.optimizer();
    GroupStatus {
        tensors: trained.iter().map(|it| it.name().into()).collect(),
        rule: optimizer.to_string(),
        learning_rate: optimizer.learning_rate(),
        weight_decay: optimizer.weight_decay(),
        effective_learning_rate: next_rate.unwrap_or(0.0),
    }
}

fn saved(file: Option<PathBuf>) -> SaveResponse {
    SaveResponse { checkpoint: file.map(|file| file.display().to_string()) }
}

#[tonic::async_trait]
impl Steering for Arc<Shared> {
    type ExportStream = Download<PullResponse>;

    async fn status(&self, _: Request<StatusRequest>) -> Reply<StatusResponse> {
        self.reply(Ok(self.describe()))
    }

    async fn configure(&self, request: Request<ConfigureRequest>) -> Reply<StatusResponse> {
        self.reply(block_in_place(|| {
            let _turn = lock(&self.operations.configuring);
            configure(self.model.store()?, request.get_ref()).map(|()| self.describe())
        }))
    }

    async fn save(&self, _: Request<SaveRequest>) -> Reply<SaveResponse> {
        let nowhere = || ErrorKind::Invalid.because("the server has no folder for checkpoints");
        let file = block_in_place(|| self.save_now(Occasion::Request)?.ok_or_else(nowhere));
        self.reply(file.map(Some).map(saved))
    }

    async fn export(&self, request: Request<ExportRequest>) -> Reply<Self::ExportStream> {
        self.reply(self.export_for(request.get_ref().averaged).await)
    }

    async fn stop(&self, _: Request<StopRequest>) -> Reply<SaveResponse> {
        // A task of its own, which goes on if the operator does not wait.
        let ended = tokio::spawn(self.clone().drain_and_save()).await;
        let cut_off = |_| Err(ErrorKind::Internal.because("the server shut down before it saved"));
        self.reply(ended.unwrap_or_else(cut_off).map(saved))
    }
}
