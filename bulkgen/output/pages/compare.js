// This lists the rows that were compared. They can be filtered by each candidate's answer too.
function answerCells(panel) {
  const answers = panel.fields ?? [["answer", panel.text ?? ""]];
  return [...answers, ...(panel.mark ? [["right or wrong", panel.mark]] : [])].map(([name, value]) => [`${panel.title}: ${name}`, value]);
}

showRows({ getCells: (row) => [...row.inputs, ...row.panels.flatMap(answerCells)] });
