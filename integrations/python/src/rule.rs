//! An update rule, from a dictionary with PyTorch's keys.

use paceline::optim::{
    Adagrad, Adam, AdamW, Lion, MomentFormat, NAdam, Optimizer, RAdam, RmsProp, Sgd, State,
    WeightFormat,
};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{Result, choose, invalid};
use crate::span::Float;

#[pyclass(frozen, module = "paceline._native")]
#[derive(Debug)]
pub(crate) struct Rule {
    pub(crate) optimizer: Optimizer,
    /// The keys of the dictionary that the rule has read.
    #[pyo3(get)]
    keys: Vec<&'static str>,
}

struct Settings<'a, 'py> {
    given: &'a Bound<'py, PyDict>,
    read: Vec<&'static str>,
}

impl<'py> Settings<'_, 'py> {
    fn get<T: FromPyObjectOwned<'py>>(&mut self, key: &'static str) -> Result<Option<T>> {
        let Some(value) = self.given.get_item(key)? else { return Ok(None) };
        self.read.push(key);
        let refusal = |_| invalid(format!("{key} is {value:?}, which is of the wrong type"));
        value.extract().map(Some).map_err(refusal)
    }
}

/// Calls the method of `rule` for each key that is given. The others keep the library's defaults.
macro_rules! configure {
    ($settings:ident, $rule:expr $(, $key:literal => $method:ident)*) => {{
        let rule = $rule;
        $(let rule = $settings.get($key)?.map_or(rule, |value| rule.$method(value));)*
        Optimizer::from(rule)
    }};
}

fn parse(name: &str, given: &mut Settings<'_, '_>) -> Result<Optimizer> {
    let rate = given.get("lr")?.ok_or_else(|| invalid("lr is missing"))?;
    let mut optimizer = match name {
        "SGD" => configure!(given, Sgd::new(rate),
            "momentum" => momentum, "dampening" => dampening, "nesterov" => nesterov),
        "Adam" if given.get("decoupled_weight_decay")? != Some(true) => {
            configure!(given, Adam::new(rate), "eps" => eps, "amsgrad" => amsgrad)
        }
        "Adam" => configure!(given, AdamW::new(rate).weight_decay(0.0),
            "eps" => eps, "amsgrad" => amsgrad),
        "AdamW" => configure!(given, AdamW::new(rate), "eps" => eps, "amsgrad" => amsgrad),
        "NAdam" => configure!(given, NAdam::new(rate), "eps" => eps,
            "momentum_decay" => momentum_decay, "decoupled_weight_decay" => decoupled_weight_decay),
        "RAdam" => configure!(given, RAdam::new(rate), "eps" => eps,
            "decoupled_weight_decay" => decoupled_weight_decay),
        "Adagrad" => configure!(given, Adagrad::new(rate), "eps" => eps,
            "lr_decay" => rate_decay, "initial_accumulator_value" => initial_sum),
        "RMSprop" => configure!(given, RmsProp::new(rate), "eps" => eps,
            "alpha" => alpha, "momentum" => momentum, "centered" => centered),
        "Lion" => Lion::new(rate).into(),
        _ => {
            let known = "SGD, Adam, AdamW, NAdam, RAdam, Adagrad, RMSprop or Lion";
            return Err(invalid(format!("the rule is {name:?}, expected {known}")));
        }
    };
    if optimizer.betas().is_some()
        && let Some([beta1, beta2]) = given.get::<[f64; 2]>("betas")?
    {
        optimizer = optimizer.with_betas(beta1, beta2)?;
    }
    if let Some(name) = given.get::<String>("moments")? {
        use MomentFormat::{Bits8, Bits16, F32};
        let formats = [("f32", F32), ("16bit", Bits16), ("8bit", Bits8)];
        optimizer = optimizer.with_moment_format(choose("moments", &name, &formats)?);
    }
    Ok(configure!(given, optimizer,
        "weight_decay" => with_weight_decay, "maximize" => with_maximize))
}

pub(crate) fn weight_format(float: Float) -> WeightFormat {
    match float {
        Float::F32 => WeightFormat::F32,
        Float::Bf16 => WeightFormat::Bf16,
        Float::F16 => WeightFormat::F16WithMaster,
    }
}

#[pymethods]
impl Rule {
    /// Keys that the rule does not have are passed over.
    #[new]
    fn new(name: &str, settings: &Bound<'_, PyDict>) -> Result<Self> {
        let mut settings = Settings { given: settings, read: Vec::with_capacity(12) };
        Ok(Self { optimizer: parse(name, &mut settings)?, keys: settings.read })
    }

    /// Refuses settings that are out of range, as a step would.
    fn check(&self) -> Result<()> {
        State::new(self.optimizer, 0)?;
        Ok(())
    }

    /// A text that is equal for two rules exactly if they keep the same columns.
    fn layout(&self) -> String {
        let mut text = String::with_capacity(128);
        for column in self.optimizer.columns(1, WeightFormat::F32) {
            text.push_str(column.name());
            text.push(char::from(b'0' + column.element_type().bytes() as u8));
        }
        text
    }

    /// Each column's name, bytes an element, elements and first bits.
    fn columns(&self, len: usize, float: usize) -> Result<Vec<(&'static str, usize, usize, u32)>> {
        let columns = self.optimizer.columns(len, weight_format(Float::numbered(float)?));
        Ok(Vec::from_iter(
            columns
                .map(|it| (it.name(), it.element_type().bytes(), it.elements(), it.first_bits())),
        ))
    }
}
