//! The scheduler: requests that run together get the tokens that the reference gives each alone.

use ferrokern::f16;
use ferrokern_models::decoder::{Finish, Limits, PAGE_TOKENS, Penalties, Request, Sampling, Scheduler};
use ferrokern_models::{Error, Result};

use super::reference::{self, Logits, greedy};
use super::{VOCABULARY, generate, gpt2, llama, load, text};
use crate::errors::assert_fails;
use crate::tiny::TinyModel;

/// What became of a request, and the steps that brought its first and its last update.
#[derive(Debug, Default)]
struct Served {
    ids: Vec<u32>,
    end: Option<Result<Finish>>,
    steps: Option<[usize; 2]>,
}

fn limits(sequences: usize, step_tokens: usize, pages: usize) -> Limits {
    Limits { sequences, step_tokens, cache_tokens: pages * PAGE_TOKENS, ..Limits::default() }
}

fn drain<T: ferrokern::Float>(scheduler: &mut Scheduler<T>, requests: usize) -> Vec<Served> {
    let mut all: Vec<_> = (0..requests).map(|_| Served::default()).collect();
    for step in 0..200 {
        for update in scheduler.step().unwrap() {
            let served = &mut all[update.request];
            assert!(served.end.is_none(), "request {} goes on after its end", update.request);
            served.ids.extend(update.token);
            served.end = update.end;
            served.steps.get_or_insert([step; 2])[1] = step;
        }
        if scheduler.is_idle() {
            return all;
        }
    }
    panic!("the scheduler is stuck: {all:?}");
}

fn serve<T: ferrokern::Float>(model: &TinyModel, limits: Limits, requests: &[Request]) -> Vec<Served> {
    let mut scheduler = load::<T>(model).unwrap().scheduler(limits).unwrap();
    for (number, request) in requests.iter().enumerate() {
        assert_eq!(scheduler.submit(request.clone()), number);
    }
    drain(&mut scheduler, requests.len())
}

/// A prompt that starts unlike those of other lengths.
fn prompt(len: usize) -> Vec<u32> {
    text(2 * len).split_off(len)
}

#[test]
fn any_limits_give_each_request_its_own_tokens() {
    let sizes = [(3, 6), (17, 3), (1, 1), (14, 5), (2, 0), (5, 4)];
    let requests = sizes.map(|(len, new)| Request::new(prompt(len), new));
    for (model, reference) in [(llama(), reference::llama as Logits), (gpt2(), reference::gpt2)] {
        let expected = sizes.map(|(len, new)| greedy(reference, &model, &prompt(len), new));
        for limits in [limits(8, 64, 16), limits(3, 5, 16), limits(8, 7, 3)] {
            for (served, expected) in serve::<f32>(&model, limits, &requests).iter().zip(&expected) {
                assert_eq!(&served.ids, expected, "{limits:?}");
                assert!(matches!(served.end, Some(Ok(Finish::Length))), "{served:?}");
            }
        }
    }
}

#[test]
fn a_long_prompt_does_not_hold_up_a_decode() {
    let requests = [Request::new(prompt(1), 6), Request::new(prompt(12), 1)];
    let served = serve::<f32>(&llama(), limits(2, 4, 2), &requests);
    // The first has a token at every step, which leaves three for each chunk of the second.
    assert_eq!([served[0].steps, served[1].steps], [Some([1, 6]), Some([4, 4])]);
}

#[test]
fn requests_wait_for_pages_in_order_and_one_that_never_fits_fails_alone() {
    let model = llama();
    let requests = [(4, 3), (15, 3), (3, 2), (2, 2)].map(|(len, new)| Request::new(prompt(len), new));
    let mut served = serve::<f32>(&model, limits(4, 32, 1), &requests);
    assert_fails!(served.remove(1).end.unwrap(), CacheTooSmall, "17 tokens", "has 16");
    assert!(
        served.windows(2).all(|pair| pair[0].steps.unwrap()[1] < pair[1].steps.unwrap()[0]),
        "{served:?}"
    );
    assert_eq!(served[2].ids, greedy(reference::llama, &model, &prompt(2), 2));
}

#[test]
fn a_request_may_come_or_be_cancelled_while_others_run() {
    let model = llama();
    let mut scheduler = load::<f32>(&model).unwrap().scheduler(limits(2, 8, 2)).unwrap();
    let [running, kept, waiting] = [2, 3, 4].map(|len| scheduler.submit(Request::new(prompt(len), 5)));
    assert!(scheduler.step().unwrap().is_empty());
    scheduler.cancel(running);
    scheduler.cancel(waiting);
    let late = scheduler.submit(Request::new(prompt(5), 5));
    let served = drain(&mut scheduler, 4);
    assert!(served[running].steps.or(served[waiting].steps).is_none());
    assert_eq!(served[kept].ids, greedy(reference::llama, &model, &prompt(3), 5));
    assert_eq!(served[late].ids, greedy(reference::llama, &model, &prompt(5), 5));
}

#[test]
fn an_end_of_text_token_hands_the_pages_on() {
    let model = llama();
    let [first, second] = [3, 6].map(|len| greedy(reference::llama, &model, &prompt(len), 4));
    assert!(!second.contains(&first[1]) && first[0] != first[1]);
    model.set("config.json", "eos_token_id", first[1]);
    let served = serve::<f32>(&model, limits(2, 8, 1), &[3, 6].map(|len| Request::new(prompt(len), 4)));
    assert!(matches!(served[0].end, Some(Ok(Finish::Stop))));
    assert_eq!([&served[0].ids, &served[1].ids], [&first[..2], &second]);
}

#[test]
fn a_seed_draws_the_same_tokens_in_any_row() {
    let model = llama();
    let cases = [
        (3, 2, Sampling::new(3.0, 1)),
        (9, 6, Sampling::new(2.0, 1 << 40).top_k(9)),
        (2, 6, Sampling::new(3.0, 7).top_p(0.8)),
    ];
    let requests = cases.map(|(len, new, sampling)| Request::new(prompt(len), new).sampling(sampling));
    for (served, (len, new, sampling)) in serve::<f32>(&model, limits(3, 6, 3), &requests).iter().zip(cases) {
        assert_eq!(served.ids, generate(&model, &prompt(len), new, sampling).unwrap());
    }
}

#[test]
fn penalties_follow_a_request_from_row_to_row() {
    let model = gpt2();
    let penalized = |len: usize, new: usize, [repetition, frequency, presence]: [f32; 3]| {
        let mut ids = prompt(len);
        for _ in 0..new {
            let logits = reference::gpt2(&model, &ids).pop().unwrap();
            let score = |id: u32| {
                let logit = logits[id as usize] as f32;
                let divisor = if ids.contains(&id) { repetition.powf(logit.signum()) } else { 1.0 };
                let count = ids[len..].iter().filter(|&&seen| seen == id).count() as f32;
                logit / divisor - frequency * count - presence * count.min(1.0)
            };
            ids.push((0..VOCABULARY as u32).max_by(|&a, &b| score(a).total_cmp(&score(b))).unwrap());
        }
        ids.split_off(len)
    };
    let cases =
        [(2, 3, [1.0, 0.0, 0.0]), (7, 9, [3.0, 0.0, 0.0]), (3, 9, [1.0, 0.7, 0.0]), (4, 9, [1.0, 0.0, 2.0])];
    let requests = cases.map(|(len, new, [repetition, frequency, presence])| {
        let penalties = Penalties::default().repetition(repetition).frequency(frequency).presence(presence);
        Request::new(prompt(len), new).penalties(penalties)
    });
    let served = serve::<f32>(&model, limits(3, 5, 4), &requests);
    for (index, (served, (len, new, penalties))) in served.iter().zip(cases).enumerate() {
        assert_eq!(served.ids, penalized(len, new, penalties), "{penalties:?}");
        assert_eq!(served.ids == greedy(reference::gpt2, &model, &prompt(len), new), index == 0);
    }
}

#[test]
fn a_bad_request_leaves_the_others_right() {
    let (model, request) = (llama(), || Request::new(prompt(3), 3));
    let requests = [
        request().sampling(Sampling::new(-1.0, 0)),
        request().penalties(Penalties::default().repetition(0.0)),
        Request::new([VOCABULARY as u32], 3),
        Request::new([], 3),
        request(),
    ];
    let [hot, penalized, unknown, empty, good] =
        serve::<f32>(&model, limits(4, 16, 4), &requests).try_into().unwrap();
    assert_fails!(hot.end.unwrap(), BadEntry, "temperature", "-1");
    assert_fails!(penalized.end.unwrap(), BadEntry, "repetition");
    assert_fails!(unknown.end.unwrap(), UnknownToken, "id 43");
    assert_fails!(empty.end.unwrap(), TokenCount, "0 tokens");
    assert_eq!(good.ids, greedy(reference::llama, &model, &prompt(3), 3));
}

#[test]
fn an_overflow_spoils_neither_its_neighbour_nor_the_next_owner_of_its_page() {
    let mut model = gpt2();
    // Only a sequence that reaches this position overflows.
    model.edit_weight("wpe.weight", |table| table.values[9 * 64..][..64].fill(65_000.0));
    model.edit_weight("h.0.attn.c_proj.bias", |bias| bias.values[0] = 1024.0);
    let requests = [(12, 3), (2, 6), (3, 3)].map(|(len, new)| Request::new(prompt(len), new));
    let mut served = serve::<f16>(&model, limits(2, 16, 2), &requests);
    assert_fails!(served.remove(0).end.unwrap(), Overflow, "f16");
    for (served, clean) in served.iter().zip(serve::<f16>(&model, limits(2, 16, 2), &requests[1..])) {
        assert!(matches!(served.end, Some(Ok(_))) && served.ids == clean.ids, "{served:?}");
    }
}
