package optest

func variableOps() []*Op {
	return []*Op{
		identity("CreateVariable", attrs{"name": "v"}),
		identity("ReadVariable", attrs{"name": "v"}),
		identity("AssignVariable", attrs{"name": "v"}),
		update("AssignAddVariable", add),
		update("AssignSubVariable", sub),
		{
			Name: "DestroyVariable", reference: noResults, HasEffect: true, readsNoFloats: true,
			cases: func(l *caseList) { l.add(attrs{"name": "v"}, Exact, extremesOf(2, 9)) },
		},
	}
}

func update(name string, f operator) *Op {
	return &Op{
		Name: name, types: numbers, reference: elementwise(f),
		cases:    func(l *caseList) { l.add(attrs{"name": "v"}, Rounded, extremesOf(5, 7), extremesOf(5, 7)) },
		extremes: func(l *extremeList) { l.add(attrs{"name": "v"}, signed(l.elements), signed(l.elements)) },
	}
}
