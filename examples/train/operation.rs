//! What keeps a trainer's pod from losing work: at its start, on a signal and at its end.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use paceline::checkpoint::{Export, Folder};
use paceline::pod::{Pod, PodBuilder};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::Result;
use crate::data::Dataset;
use crate::flags::Flags;

/// The metadata key of the training images' checksum.
const IMAGES: &str = "images.crc32";

/// Has the pod save in the `--checkpoint` folder, and refuse to resume a run on other images. A
/// checkpoint with no checksum is taken on trust.
pub fn checkpoints(pod: PodBuilder, flags: &Flags, data: &Dataset) -> PodBuilder {
    let Some(folder) = &flags.checkpoint else { return pod };
    let ours = data.checksum();
    pod.checkpoints(Folder::new(folder)).metadata(IMAGES, &ours).check_resume(move |saved| {
        let Some(theirs) = saved.get(IMAGES).filter(|&it| *it != ours) else { return Ok(()) };
        Err(format!(
            "the checkpoint was trained on other images (CRC-32 {theirs}, and these have {ours}); \
             give the same --data, or another --checkpoint folder"
        )
        .into())
    })
}

/// On Ctrl-C or SIGTERM, the batches in flight are finished and the pod saves. A further Ctrl-C
/// ends the process at once. A further SIGTERM does not, since `timeout` sends two.
pub fn stop_on_signals(pod: &Pod) -> Result<()> {
    let (signalled, pod) = (Arc::new(AtomicBool::new(false)), pod.clone());
    flag::register_conditional_shutdown(SIGINT, 130, signalled.clone())?;
    flag::register(SIGINT, signalled.clone())?;
    flag::register(SIGTERM, signalled.clone())?;
    std::thread::Builder::new().spawn(move || {
        // Relaxed: the flag publishes nothing.
        while !signalled.load(Ordering::Relaxed) {
            std::thread::sleep(Duration::from_millis(25));
        }
        pod.stop();
    })?;
    Ok(())
}

/// Exports the weights of a run that has `ended` so. If only its last checkpoint failed, the export
/// is the one copy of the work, and is written all the same.
pub fn finish(pod: &Pod, ended: paceline::Result<()>, export: Option<&Export>) -> Result<()> {
    let Some(export) = export.filter(|_| pod.check().is_ok()) else { return Ok(ended?) };
    match (ended, export.write(&pod.store().snapshot())) {
        (Ok(()), exported) => Ok(exported?),
        (Err(error), Ok(())) => Err(format!("{error}; the export has been written").into()),
        (Err(error), Err(also)) => Err(format!("{error}; the export failed too: {also}").into()),
    }
}
