# A model-written, model-labelled task, for comparing the log-likelihoods of two backends. Its accuracy means nothing.
task: questions
dataset_path: json
dataset_kwargs: {data_files: {test: benchmarks/lm_eval/questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: label
metric_list: [{metric: acc}]
